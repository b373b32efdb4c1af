"""Write predictions to a CSV file."""

from collections.abc import Sequence
from pathlib import Path

from wardround.inference.decisions import Prediction
from wardround_common.errors import ConfigError
from wardround_common.io.csv_writer import write_csv

_COLUMNS = ("path", "label", "confidence")


def check_output_path(path: Path) -> None:
    """Raise ConfigError unless `path` is new, empty or an earlier predictions file."""
    if path.exists() and not path.is_file():
        raise ConfigError(f"--out {path} is not a file. Name one, such as predictions.csv.")
    if path.exists():
        header = ",".join(_COLUMNS).encode()
        with path.open("rb") as file:
            if file.read(len(header)) not in (header, b""):
                raise ConfigError(
                    f"{path} exists and is not a predictions file. Choose another --out."
                )


def write_predictions(path: Path, predictions: Sequence[Prediction], *, per_patient: bool) -> None:
    """Write one row for each of `predictions`, of which there is at least one."""
    rows = [_build_row(prediction, per_patient=per_patient) for prediction in predictions]
    write_csv(path, [list(rows[0]), *(list(row.values()) for row in rows)])


def _build_row(prediction: Prediction, *, per_patient: bool) -> dict[str, object]:
    return {
        **{column: getattr(prediction, column) for column in _COLUMNS},
        **{f"p_{name}": value for name, value in prediction.probabilities.items()},
        "unfamiliar": None if prediction.unfamiliar is None else int(prediction.unfamiliar),
        "patient": prediction.patient,
        **{f"positive_{name}": int(value) for name, value in prediction.positive.items()},
        **({"images": prediction.image_count} if per_patient else {}),
    }
