"""The registry of methods. Listing them imports neither torch nor any method."""

from __future__ import annotations

from functools import cache
from importlib import import_module
from importlib.metadata import EntryPoint, entry_points
from inspect import getsource
from pathlib import Path
from typing import TYPE_CHECKING

from pydantic import JsonValue, ValidationError

from wardround_client.errors import SiteError
from wardround_common import __version__
from wardround_common.errors import format_validation_error, suggest_name
from wardround_common.io.hashing import hash_bytes
from wardround_common.plan_options import FEDAVG, POOLED
from wardround_common.protocol.messages import MethodMetadata
from wardround_common.records import Record

if TYPE_CHECKING:
    from wardround_client.learning import Method

ALLOWED = ("mutual-distillation", "generative-kd", "lwf", "finetune", "frozen", FEDAVG)
"""The default of `methods` in site.toml."""
BUILT_IN = (*ALLOWED, POOLED)
_ENTRY_POINT_GROUP = "wardround.methods"


@cache
def _find_entry_points() -> dict[str, EntryPoint]:
    """Map method names to entry points. A plug-in cannot override a built-in method."""
    built_in = {
        name: EntryPoint(name, f"{__name__}.{name.replace('-', '_')}:METHOD", _ENTRY_POINT_GROUP)
        for name in BUILT_IN
    }
    plug_ins = {point.name.lower(): point for point in entry_points(group=_ENTRY_POINT_GROUP)}
    return built_in | plug_ins | built_in


def describe_missing_method(name: str) -> str | None:
    """Return an error message if the method `name` is not installed, and otherwise None."""
    if name in BUILT_IN or name in _find_entry_points():
        return None
    return f"There is no method {name!r}. {suggest_name(name, _find_entry_points())}"


def load_method(name: str) -> Method:
    """Import the method `name`.

    Raises:
        SiteError: The method is not installed, or its entry point does not load as a Method.
    """
    from wardround_client.learning import Method

    if problem := describe_missing_method(name):
        raise SiteError("method", problem)
    point = _find_entry_points()[name]
    message = f"The package of the method {name!r} is broken: it fails to load. Reinstall it."
    try:
        method = point.load()
    except Exception as error:
        raise SiteError("method", message, f"{point.value}: {error!r}") from error
    if not isinstance(method, Method):
        raise SiteError("method", message, f"{point.value} is not a Method.")
    return method


def validate_settings(name: str, settings: dict[str, JsonValue]) -> Record:
    """Validate the plan's [settings] for the method `name`, or raise SiteError."""
    model = load_method(name).settings
    try:
        return model.model_validate(settings)
    except ValidationError as error:
        problems = format_validation_error(error, model)
        message = f"The plan's [settings] are not valid for {name}: {problems}"
        raise SiteError("method", message) from error


def get_method_version(name: str) -> str:
    """Return wardround's version, followed by the package's version for a plug-in."""
    package = _find_entry_points()[name].dist
    return f"{__version__}+{package.version}"[:40] if package else __version__


def hash_method_code(name: str) -> str:
    """Hash the source of the method, of the built-in methods it extends, and of `learning/`."""
    shared_paths = sorted(Path(__file__).parents[1].glob("learning/*.py"))
    method = load_method(name)
    base_classes = [*method.settings.__mro__, *getattr(method.learner, "__mro__", ())]
    base_modules = [base.__module__ for base in base_classes]
    modules = {
        _find_entry_points()[name].module,
        *(base for base in base_modules if base.startswith(__name__)),
    }
    sources = [getsource(import_module(module)) for module in sorted(modules)]
    sources += [path.read_text("utf-8") for path in shared_paths]
    return hash_bytes("".join(sources).encode())


def describe_method(name: str, settings: dict[str, JsonValue]) -> MethodMetadata:
    """Describe the method `name`, with validated `settings`, for the coordinator."""
    method = load_method(name)
    return MethodMetadata(
        settings=validate_settings(name, settings).model_dump(mode="json"),
        code=hash_method_code(name),
        trains=method.learner is not None,
        has_classifier=method.has_classifier,
        needs_means=method.needs_means,
        head=method.head,
        refresh=method.refresh,
        gate=method.gate,
        is_multi_label=method.is_multi_label,
    )
