import pytest
from pydantic import Field

from wardround_common.errors import ConfigError
from wardround_common.io.toml_io import read_record, write_record
from wardround_common.records import Record


class Settings(Record):
    format: int = 1
    labels: dict[str, str] = Field(default_factory=dict)
    text: str = ""
    """Free text."""
    limit: float | None = Field(None, examples=[16])
    names: tuple[str, ...] = ()


@pytest.mark.parametrize("text", ["", 'C:\\scans "ö"\n# 😀', "\x7f\x00\t"])
def test_write_record_special_characters_round_trip(tmp_path, text):
    settings = Settings(labels={text: text, "a.b": "c"}, text=text, names=(text, "x"))
    write_record(settings, tmp_path / "settings.toml")
    assert read_record(Settings, tmp_path / "settings.toml", "settings") == settings


def test_write_record_adds_descriptions_and_comments_out_unset_keys(tmp_path):
    write_record(Settings(), tmp_path / "settings.toml")
    assert '# Free text.\ntext = ""\n\n# limit = 16\n' in (tmp_path / "settings.toml").read_text()


def test_read_record_later_format_raises(tmp_path):
    write_record(Settings(format=2), tmp_path / "settings.toml")
    with pytest.raises(ConfigError, match="later format 2"):
        read_record(Settings, tmp_path / "settings.toml", "settings")
