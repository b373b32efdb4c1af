"""The classifier head, solved from pooled statistics."""
