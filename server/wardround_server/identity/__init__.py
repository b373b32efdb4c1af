"""Certificates and site membership."""
