"""Code shared by the coordinator and sites: plan, messages, model file, head and metrics."""

__version__ = "0.5.0"
