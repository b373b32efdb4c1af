"""Patient-level differential privacy: the budget, the mechanisms and the accounted requests."""
