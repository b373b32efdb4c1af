"""The example plug-in, built as a wheel and discovered through its entry point."""

import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from support.samples import run_simulation
from wardround_client import methods
from wardround_client.config import SiteConfig
from wardround_client.errors import SiteError
from wardround_client.privacy import policy
from wardround_common.errors import WardroundError

EXAMPLE = Path(__file__).parents[2] / "examples" / "anchored"


@pytest.fixture
def plugin_directory(tmp_path, monkeypatch):
    build = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path]
    subprocess.run(build, cwd=EXAMPLE, check=True, capture_output=True)
    zipfile.ZipFile(next(tmp_path.glob("*.whl"))).extractall(tmp_path / "plugin_directory")
    monkeypatch.syspath_prepend(tmp_path / "plugin_directory")
    methods._find_entry_points.cache_clear()
    yield tmp_path / "plugin_directory"
    methods._find_entry_points.cache_clear()
    sys.modules.pop("wardround_anchored", None)


@pytest.mark.usefixtures("plugin_directory")
def test_plugin_trains_with_its_own_settings(images, tmp_path):
    plan = {"method": "anchored", "settings": {"anchor_weight": 2, "batch_size": 4}}
    results = run_simulation(images, tmp_path / "run", tasks="a,b/c,d", plan=plan).results
    assert results.settings.settings["anchor_weight"] == 2
    assert results.tasks[1].losses[-1]["anchor"] > 0
    assert results.tasks[1].version.endswith("+1.0")


@pytest.mark.usefixtures("plugin_directory")
def test_plugin_not_in_site_methods_is_refused_without_import():
    site = {"name": "north", "data": "scans"}
    with pytest.raises(SiteError, match="does not allow 'anchored'"):
        policy.check_method(SiteConfig(**site), "anchored")
    policy.check_method(SiteConfig(**site, methods=["Anchored"]), "anchored")
    assert "wardround_anchored" not in sys.modules


def test_plugin_cannot_override_built_in_method(plugin_directory):
    (entry_points_path,) = plugin_directory.glob("*.dist-info/entry_points.txt")
    entry_points_path.write_text(entry_points_path.read_text().replace("anchored =", "frozen ="))
    assert methods.load_method("frozen").learner is None


@pytest.mark.parametrize("code", ["import absent_module", "METHOD = 3"])
def test_plugin_load_failure_names_package(plugin_directory, images, tmp_path, code):
    (plugin_directory / "wardround_anchored.py").write_text(code)
    with pytest.raises(WardroundError, match=r"(?s)'anchored' is broken.*wardround_anchored"):
        run_simulation(images, tmp_path / "run", method="anchored")
