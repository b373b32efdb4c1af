import json

import numpy as np
import pytest
import safetensors.numpy
from safetensors import safe_open

from wardround_common.errors import StorageError
from wardround_common.models.encoder_spec import EncoderSpec
from wardround_common.models.head import Head
from wardround_common.models.model_file import FORMAT, ModelCard, ModelFile
from wardround_common.models.out_of_distribution import Reference


@pytest.fixture
def model_path(tmp_path):
    rng = np.random.default_rng(0)
    spec = EncoderSpec(backbone="tiny", image_size=32, mean=(0, 0, 0), std=(1, 1, 1), widths=(4,))
    model = ModelFile(
        ModelCard(classes=("ödem", "normal"), encoder=spec, method="frozen", synthetic=True),
        safetensors.numpy.save({"kernel": rng.random(2**20, np.float32), "steps": np.array(3)}),
        Head(weight=rng.random((2, 4)), bias=rng.random(2)),
        Reference(means=rng.random((2, 4)), scale=np.ones(4), limit=2),
    )
    (tmp_path / "model.safetensors").write_bytes(model.encode())
    return tmp_path / "model.safetensors"


def rewrite_metadata(path, **changes):
    """Set metadata keys, and remove those whose value is None."""
    with safe_open(path, "numpy") as file:
        metadata = json.loads(file.metadata()["wardround"]) | changes
    text = json.dumps({key: value for key, value in metadata.items() if value is not None})
    path.write_bytes(safetensors.numpy.save(safetensors.numpy.load_file(path), {"wardround": text}))


def test_model_file_round_trip_gives_identical_bytes(model_path):
    assert ModelFile.read(model_path).encode() == model_path.read_bytes()


def test_model_file_with_zeroed_megabyte_raises(model_path):
    with model_path.open("r+b") as file:
        file.seek(2**20)
        file.write(bytes(2**20))
    with pytest.raises(StorageError, match="checksum does not match"):
        ModelFile.read(model_path)


def test_model_file_truncated_raises(model_path):
    model_path.write_bytes(model_path.read_bytes()[:-1])
    with pytest.raises(StorageError, match="truncated"):
        ModelFile.read(model_path)


@pytest.mark.parametrize(
    "changes", [{"classes": ["normal", "ödem"]}, {"checksum": None}, {"format": 1}]
)
def test_model_file_with_altered_metadata_raises(model_path, changes):
    rewrite_metadata(model_path, **changes)
    with pytest.raises(StorageError, match="checksum does not match"):
        ModelFile.read(model_path)


def test_model_file_of_format_1_loads_and_encodes_as_latest_format(model_path):
    expected = model_path.read_bytes()
    rewrite_metadata(model_path, format=1, checksum=None)
    assert ModelFile.read(model_path).encode() == expected


def test_model_file_of_later_format_raises(model_path):
    rewrite_metadata(model_path, format=FORMAT + 1)
    with pytest.raises(StorageError, match="Upgrade wardround"):
        ModelFile.read(model_path)
