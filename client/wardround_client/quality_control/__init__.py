"""Checks of labels and models that a site computes from its own images."""
