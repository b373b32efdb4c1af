"""Device name validation. This module does not import torch."""

import re

from wardround_common.errors import ConfigError

DEVICE_PATTERN = r"^(auto|cpu|cuda(:(0|[1-9][0-9]?))?)$"


def check_device_name(name: str) -> str:
    """Return `name` normalized, or raise ConfigError if it does not match DEVICE_PATTERN."""
    if not re.match(DEVICE_PATTERN, name := name.strip().lower()):
        raise ConfigError(f"Unknown device {name!r}. Use auto, cpu, cuda or cuda:N.")
    return name
