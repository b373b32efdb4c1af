"""Enrolment and the Flower adapter."""
