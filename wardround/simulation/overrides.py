"""Apply the keyword arguments of `simulate` to a plan's keys.

The accepted keywords are the fields of `Options` and `SimulationOptions`, so a new plan key needs
no declaration here.
"""

from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any

from wardround.simulation.scenario import SimulationOptions
from wardround_common.errors import ConfigError, suggest_name
from wardround_common.plan import read_plan_file
from wardround_common.plan_options import Options

PlanSource = str | PathLike[str] | Mapping[str, Any]

_TABLE_KEY = "simulation"


def apply_overrides(plan: PlanSource | None, overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Return the keys of `plan`, not yet validated, with each override that is not None applied.

    Raises:
        ConfigError: An override names no plan key, or the plan file is unreadable.
    """
    plan_names = Options.model_fields.keys() - {_TABLE_KEY}
    table_names = SimulationOptions.model_fields.keys() - plan_names
    for name in overrides:
        if name not in plan_names and name not in table_names:
            suggestion = suggest_name(name, sorted([*plan_names, *table_names]))
            raise ConfigError(f"Unknown argument {name!r}. {suggestion}")
    keys = dict(plan or {}) if isinstance(plan, Mapping | None) else read_plan_file(Path(plan))
    values = {name: value for name, value in overrides.items() if value is not None}
    keys |= {name: value for name, value in values.items() if name in plan_names}
    # Anything but a table is left for plan validation to report.
    if isinstance(table := keys.get(_TABLE_KEY, {}), Mapping):
        table_values = {name: value for name, value in values.items() if name in table_names}
        keys[_TABLE_KEY] = {**table, **table_values}
    return keys
