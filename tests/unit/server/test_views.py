"""The dashboard's routes, the report, the tables and the terminal's views."""

import csv
import json
import shutil
import socket

import httpx
import numpy as np
import pytest
from prometheus_client.parser import text_string_to_metric_families
from scipy.stats import binomtest

import wardround
from support.samples import RecordingCallback, make_plan_keys, run_simulation
from wardround_common import metrics
from wardround_server.reporting.status import SiteStatus, Status
from wardround_server.storage.ledger import Ledger
from wardround_server.views import dashboard, pages

NAME = "=<img src=x>"


@pytest.fixture(scope="module")
def run(images, tmp_path_factory):
    root = tmp_path_factory.mktemp("views")
    data = shutil.copytree(images, root / "data")
    for directory in list(data.glob("*/a")):
        directory.rename(directory.with_name(NAME))
    plan = make_plan_keys(("north", [NAME, "b"]), ("south", "bc"), ("east", "d"))
    return run_simulation(data, root / "run", plan=plan, method="finetune", epochs=8)


@pytest.fixture(scope="module")
def disjoint_run(images, tmp_path_factory):
    """A run in which each class comes from one site, with its callback."""
    callback, directory = RecordingCallback(), tmp_path_factory.mktemp("disjoint")
    run = run_simulation(images, directory, tasks="a,b/c", method="frozen", callback=callback)
    return run, callback


@pytest.fixture(scope="module")
def client(run):
    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        dashboard.serve_dashboard(run.directory, listener) as url,
        httpx.Client(base_url=url, trust_env=False) as client,
    ):
        yield client


@pytest.mark.parametrize("path", ["", "report.html"])
def test_dashboard_markup_in_class_name_is_escaped(client, path):
    page = client.get(path).text
    assert "=&lt;img src=x&gt;" in page
    assert "<img" not in page


def test_dashboard_serves_model_of_each_task(client, run, tmp_path):
    assert client.get("models/task-3.safetensors").content == run.model_path.read_bytes()
    (tmp_path / "first").write_bytes(client.get("models/task-1.safetensors").content)
    assert wardround.load_model(tmp_path / "first").classes == (NAME, "b")


@pytest.mark.parametrize(
    "path", ["ledger.sqlite", "models/task-4.safetensors", f"models/task-{10**30}.safetensors"]
)
def test_dashboard_unpublished_path_returns_404(client, path):
    assert client.get(path).status_code == 404


def test_dashboard_foreign_host_header_returns_403(client):
    assert client.get("", headers={"host": "rebound.example"}).status_code == 403


def test_dashboard_sections_omit_results_already_displayed(client):
    assert "results" in client.get("sections?task_count=2").json()
    assert "results" not in client.get("sections?task_count=3").json()


def test_dashboard_metrics_report_state_scores_and_traffic(client, run):
    families = text_string_to_metric_families(client.get("metrics").text)
    samples = {(s.name, *s.labels.values()): s.value for f in families for s in f.samples}
    assert samples["wardround_state", "finished"] == 1
    assert samples["wardround_average_accuracy",] == run.results.average_accuracy
    model_size = run.model_path.stat().st_size
    assert samples["wardround_site_bytes_total", "from_site", "north"] > model_size


def test_dashboard_non_loopback_address_requires_token(run):
    with (
        socket.create_server(("0.0.0.0", 0)) as listener,
        dashboard.serve_dashboard(run.directory, listener) as url,
        httpx.Client(trust_env=False) as client,
    ):
        metrics_url = url.split("?")[0] + "metrics"
        urls = (metrics_url, url[:-1], url, metrics_url)
        assert [client.get(url).status_code for url in urls] == [401, 401, 200, 200]


def test_dashboard_site_table_shows_key_fingerprint():
    fingerprint = " ".join(["0a1b"] * 8)
    sites = {"north": SiteStatus(fingerprint=fingerprint), "south": SiteStatus()}
    html = pages.render_live_sections(Status(sites=sites), [])["status"]
    assert fingerprint in html
    assert html.count("Key fingerprint") == 1


def test_transfer_includes_site_before_its_first_task(run):
    first = run.results.tasks[0]
    assert set(first.transfer) == {"north", "south"}
    assert list(first.scores.per_site) == ["north"]
    rows = list(csv.reader((run.directory / "tables" / "transfer.csv").read_text().splitlines()))
    assert rows[0] == ["model_after_task", "north", "south", "east"]
    assert rows[1][2:] == [f"{first.transfer['south']:.6f}", ""]


def test_tables_keep_released_file_names(run):
    stems = {path.stem for path in (run.directory / "tables").iterdir()}
    assert stems >= {"tasks", "classes", "sites", "transfer", "confusion"}


def test_tables_formula_in_class_name_is_escaped(run):
    tables = [path.read_text().splitlines() for path in (run.directory / "tables").iterdir()]
    cells = [cell for table in tables for row in csv.reader(table) for cell in row]
    assert f"'{NAME}" in cells
    assert not [cell for cell in cells if cell.startswith("=")]


def test_model_card_lists_declines_and_refresh_setting(run):
    report = run.report_path.read_text()
    assert ("site", "north") in [(decline.kind, decline.name) for decline in run.results.declines]
    assert "The site <b>north</b>: accuracy fell" in report
    assert "never read again" in report


def test_report_loads_no_script_or_external_resource(run):
    report = run.report_path.read_text()
    assert not [word for word in ("<script", "http:", "https:", 'src="') if word in report]


def test_model_card_one_site_per_class_warns_of_confounding(run, disjoint_run):
    confounded_run, callback = disjoint_run
    assert "scanner" in " ".join(callback.events).partition("Starting")[0]
    assert "confounded with scanner" in confounded_run.report_path.read_text()
    assert "confounded with scanner" not in run.report_path.read_text()


def test_status_finished_run_prints_json_and_table(run, command):
    _, output = command("coordinator", "status", run.directory, "--json")
    assert json.loads(output)["tasks_done"] == 3
    exit_code, output = command("coordinator", "status", run.directory, "--watch", "--check")
    assert (exit_code, "finished: 3 of 3" in output, NAME in output) == (0, True, True)


@pytest.mark.parametrize(
    ("state", "exit_codes"), [("failed", [1, 1]), ("running", [0, 3]), ("waiting", [0, 4])]
)
def test_status_exit_code_reflects_state(command, tmp_path, state, exit_codes):
    Ledger(tmp_path).set_note("status", Status(state=state).model_dump_json())
    arguments = ["coordinator", "status", tmp_path]
    assert [command(*arguments)[0], command(*arguments, "--check")[0]] == exit_codes


def test_compare_prints_one_column_per_run(run, disjoint_run, command):
    runs = (run, disjoint_run[0])
    _, output = command("compare", *(run.directory for run in runs))
    row = next(line for line in output.splitlines() if "(A_K)" in line)
    assert row.split()[-2:] == [f"{run.results.average_accuracy:.1%}" for run in runs]


@pytest.mark.parametrize(("successes", "count"), [(0, 5), (7, 9), (180, 205), (40, 40)])
def test_wilson_interval_matches_scipy(successes, count):
    expected = binomtest(successes, count).proportion_ci(method="wilson")
    assert metrics.compute_wilson_interval(successes / count, count) == pytest.approx(
        expected, abs=1e-6
    )


@pytest.mark.parametrize("overconfidence", [1, 4])
def test_calibration_error_from_histogram_matches_direct_formula(overconfidence):
    rng = np.random.default_rng(0)
    logits = 2 * rng.normal(size=(4000, 3))
    labels = (logits + rng.gumbel(size=logits.shape)).argmax(axis=1)
    logits *= overconfidence
    confidence = (np.exp(logits) / np.exp(logits).sum(axis=1, keepdims=True)).max(axis=1)
    is_correct, bins = logits.argmax(axis=1) == labels, np.minimum(confidence * 15, 14).astype(int)
    expected = (
        sum(abs((is_correct - confidence)[bins == index].sum()) for index in range(15)) / 4000
    )
    counts = sum(metrics.compute_confidence_histogram(logits[labels == c], c) for c in range(3))
    assert metrics.compute_calibration_error(counts) == pytest.approx(expected, abs=0.002)
