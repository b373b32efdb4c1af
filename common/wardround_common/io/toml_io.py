"""Reading and writing user-editable TOML files."""

import textwrap
import tomllib
from pathlib import Path
from typing import Any, TypeVar

import tomlkit
from pydantic import ValidationError

from wardround_common.errors import ConfigError, format_validation_error
from wardround_common.io.atomic_write import write_private_file
from wardround_common.records import Record

MAX_BYTES = 1_000_000
_COMMENT_WIDTH = 96

R = TypeVar("R", bound=Record)


def read_toml(path: Path, description: str) -> dict[str, Any]:
    """Parse a TOML file. `description` names the kind of file in error messages.

    Raises:
        ConfigError: The file is unreadable, over MAX_BYTES, not UTF-8 or not TOML.
    """
    subject = f"The {description} {path}"
    try:
        if (size := path.stat().st_size) > MAX_BYTES:
            raise ConfigError(
                f"{subject} has {size:,} bytes, over the limit of {MAX_BYTES:,}. Check the path."
            )
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise ConfigError(f"Cannot read the {description} {path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise ConfigError(f"{subject} is not UTF-8 text. Save it as UTF-8.") from error
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise ConfigError(f"{subject} is not valid TOML: {error}.") from error


def read_record(record_type: type[R], path: Path, description: str) -> R:
    """Parse a TOML file as `record_type`, whose `format` field defaults to the latest format.

    Raises:
        ConfigError: The file is unreadable, has a later format or fails validation.
    """
    keys = read_toml(path, description)
    max_format = record_type.model_fields["format"].default
    if isinstance(file_format := keys.get("format"), int) and file_format > max_format:
        raise ConfigError(
            f"The {description} {path} has the later format {file_format}; this version reads up "
            f"to format {max_format}. Upgrade wardround."
        )
    try:
        return record_type.model_validate(keys)
    except ValidationError as error:
        raise ConfigError(
            f"The {description} {path} is not valid. {format_validation_error(error, record_type)}"
        ) from error


def write_record(record: Record, path: Path) -> None:
    """Write `record` with mode 0600, each key preceded by its field's description as a comment.

    A key whose value is None is commented out, with the field's first example as its value.
    """
    blocks, values = [], record.model_dump(mode="json")
    # The record's own fields come before inherited ones.
    for key in dict.fromkeys([*type(record).__annotations__, *values]):
        field = type(record).model_fields[key]
        comment_lines = textwrap.wrap(field.description or "", _COMMENT_WIDTH)
        comment = "".join(f"# {line}\n" for line in comment_lines)
        if values[key] is None:
            blocks.append(f"{comment}# {_format_assignment(key, (field.examples or [''])[0])}")
        else:
            blocks.append(comment + _format_assignment(key, values[key]))
    write_private_file(path, "\n".join(blocks).encode())


def _format_assignment(key: str, value: object) -> str:
    """Format `key = value` on one line: a [table] header would capture all later keys."""
    if isinstance(value, dict):
        table = tomlkit.inline_table()
        table.update(value)
        value = table
    return tomlkit.dumps({key: value})
