"""Atomic writes, hashing, locks and file formats."""
