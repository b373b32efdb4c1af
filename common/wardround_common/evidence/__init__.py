"""Statistics for a clinical study that sites and coordinator compute in the same way."""
