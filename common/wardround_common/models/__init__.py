"""Encoder specification, classifier head, model file and weight storage."""
