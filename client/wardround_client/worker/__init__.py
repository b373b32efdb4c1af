"""Command dispatch and job execution."""
