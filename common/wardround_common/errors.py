"""User-facing exceptions, and helpers that format their messages."""

from collections.abc import Iterable, Sequence
from difflib import get_close_matches
from typing import Any, get_args

from pydantic import BaseModel, ValidationError


class WardroundError(Exception):
    """Base class of errors whose message states the cause and the fix."""


class ConfigError(WardroundError):
    """A plan, settings file, option or argument is invalid."""


class DataError(WardroundError):
    """Images or labels are missing, ambiguous or unreadable."""


class StorageError(WardroundError):
    """A ledger, model file, backup or directory is missing, corrupt or of a later format."""


class TransportError(WardroundError):
    """A site, the coordinator or a child process is unreachable or sent an invalid message."""


def format_list(items: Sequence[object], *, separator: str = ", ", max_items: int = 20) -> str:
    """Join items for a message, replacing those past `max_items` with their count."""
    texts = [str(item) for item in items[:max_items]]
    if len(items) > max_items:
        texts.append(f"and {len(items) - max_items} more")
    return separator.join(texts)


def suggest_name(name: str, valid_names: Iterable[str]) -> str:
    """Return a hint with the closest match to `name`, or with all `valid_names` if none is near."""
    choices = list(valid_names)
    if matches := get_close_matches(name.casefold(), choices, n=1):
        return f"Did you mean {matches[0]!r}?"
    return f"Choose from: {format_list(choices)}."


def format_validation_error(error: ValidationError, model: type[BaseModel]) -> str:
    """Format an error from validating `model`, one line per key. List indices start at 1."""
    problems = []
    for problem in error.errors():
        location = [str(part + 1) if isinstance(part, int) else part for part in problem["loc"]]
        message = problem["msg"].removeprefix("Value error, ").rstrip(".") + "."
        if problem["type"] == "extra_forbidden":
            key = location.pop()
            keys = _list_valid_keys(model, problem["loc"][:-1])
            message = f"unknown key {key!r}. {suggest_name(key, keys) if keys else 'Remove it.'}"
        problems.append(f"{' '.join(location)}: {message}" if location else message)
    return format_list(problems, separator="\n", max_items=10)


def _list_valid_keys(model: Any, location: Sequence[str | int]) -> list[str]:
    """List the keys accepted by the model nested at `location` within `model`."""
    if location and isinstance(location[0], int):
        return _list_valid_keys(get_args(model)[0], location[1:])
    fields = {field.alias or name: field for name, field in model.model_fields.items()}
    if not location:
        return list(fields)
    return _list_valid_keys(fields[location[0]].annotation, location[1:])
