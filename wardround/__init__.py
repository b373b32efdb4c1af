"""Federated continual learning of one image classifier across hospitals."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from wardround_common import __version__

if TYPE_CHECKING:
    from wardround.benchmarking.trials import Benchmark, benchmark
    from wardround.inference.decisions import Prediction
    from wardround.inference.evaluation import Evaluation
    from wardround.inference.prediction import Model, load_model
    from wardround.simulation.run import Run, simulate
    from wardround.tracking.exporter import log_metrics
    from wardround_common.errors import (
        ConfigError,
        DataError,
        StorageError,
        TransportError,
        WardroundError,
    )
    from wardround_server.reporting.results import Results

__all__ = [
    "Benchmark",
    "ConfigError",
    "DataError",
    "Evaluation",
    "Model",
    "Prediction",
    "Results",
    "Run",
    "StorageError",
    "TransportError",
    "WardroundError",
    "__version__",
    "benchmark",
    "load_model",
    "log_metrics",
    "simulate",
]

# Imported on first access, so that the command line starts without torch.
_MODULE_BY_NAME = {
    "Benchmark": "wardround.benchmarking.trials",
    "benchmark": "wardround.benchmarking.trials",
    "Evaluation": "wardround.inference.evaluation",
    "Model": "wardround.inference.prediction",
    "Prediction": "wardround.inference.decisions",
    "load_model": "wardround.inference.prediction",
    "Run": "wardround.simulation.run",
    "simulate": "wardround.simulation.run",
    "log_metrics": "wardround.tracking.exporter",
    "Results": "wardround_server.reporting.results",
    "ConfigError": "wardround_common.errors",
    "DataError": "wardround_common.errors",
    "StorageError": "wardround_common.errors",
    "TransportError": "wardround_common.errors",
    "WardroundError": "wardround_common.errors",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _MODULE_BY_NAME:
            raise AttributeError(f"module 'wardround' has no attribute {name!r}")
        return getattr(import_module(_MODULE_BY_NAME[name]), name)
