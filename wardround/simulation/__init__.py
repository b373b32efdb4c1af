"""Run a coordinator and its sites on one machine."""
