"""Results, run status and progress callbacks."""
