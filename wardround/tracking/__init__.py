"""Export a run's metrics to experiment trackers. Each backend is an optional dependency."""
