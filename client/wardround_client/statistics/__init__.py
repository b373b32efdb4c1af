"""Moments and covariances of the site's features."""
