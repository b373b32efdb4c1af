"""A clinical study's results in the report, the tables and the console."""

import csv
import re
from html import unescape

import pytest
from PIL import Image

from support.samples import make_image, make_plan_keys, run_simulation
from wardround.cli import console
from wardround_server.reporting.results_evidence import SubgroupGap, Subgroups
from wardround_server.storage.ledger import Ledger
from wardround_server.storage.local_baseline import BaselineComparison
from wardround_server.views import pages
from wardround_server.views.methods_text import build_methods_paragraph
from wardround_server.views.tables import TABLES

NAME = "<i>b"
PATIENT_COUNTS = {"train": 10, "val": 4, "test": 8}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Two training sites and an external one. Only one test patient of a class is under 40."""
    (data := tmp_path_factory.mktemp("study") / "data").mkdir()
    rows = [["path", "label", "site", "split", "patient", "sex", "age"]]
    for site in ("north", "south", "west"):
        for label in ("a", NAME):
            for split, count in PATIENT_COUNTS.items():
                for index in range(count):
                    path = f"{len(rows)}.png"
                    Image.fromarray(make_image(label[-1], path)).save(data / path)
                    rows.append(
                        [path, label, site, split, path, "FM"[index % 2], 70 if index else 9]
                    )
    with (data / "labels.csv").open("w", newline="") as file:
        csv.writer(file).writerows(rows)
    keys = {"target_sensitivity": {NAME: 0.9}, "subgroups": ["sex", "age"], "ordinal": True}
    plan = make_plan_keys(*((site, ["a", NAME]) for site in ("north", "south", "west")), **keys)
    plan["task"][-1]["evaluate_only"] = True
    return run_simulation(data, data.with_name("run"), plan=plan, method="frozen", sites_by="site")


def render_report(run, **update):
    ledger = Ledger.open(run.directory)
    results = run.results.model_copy(update=update)
    return str(pages.render_results(ledger.read_setup(), ledger.read_tasks(), results, live=False))


def get_section_text(html, section_id):
    section = re.search(f'<section id="{section_id}".*?</section>', html, re.S)[0]
    return " ".join(unescape(re.sub("<[^>]*>", " ", section)).split())


def read_table(run, name):
    return list(csv.DictReader((run.directory / "tables" / f"{name}.csv").read_text().splitlines()))


def test_report_navigation_links_to_each_section(run):
    html = run.report_path.read_text()
    targets = re.findall(r'href="#(\w+)"', html)
    assert targets == re.findall(r'<section id="(\w+)"', html)
    assert {"external", "patients", "operating_points", "curves", "subgroups"} < set(targets)
    assert NAME not in html


def test_report_summary_states_internal_and_external_intervals(run):
    text = get_section_text(run.report_path.read_text(), "summary")
    for cohort, source in ((run.results, "2 training sites"), (run.results.external, "west")):
        low = cohort.intervals["balanced_accuracy"][0]
        score = f"balanced accuracy was {cohort.balanced_accuracy:.1%} (95% CI {100 * low:.1f}"
        assert re.search(f"from {source}[^.]*{re.escape(score)}", text)
    assert "quadratic weighted kappa" in text


def test_report_without_external_site_says_so(run):
    html = render_report(run, external=None)
    assert "No site has tested this model" in get_section_text(html, "summary")
    assert "#external" not in html


@pytest.mark.parametrize(
    ("outcome", "expected"),
    [("gain", "Gained +"), ("inconclusive", "No measurable gain"), ("loss", "Gained nothing")],
)
def test_report_gains_state_outcome_and_suppression(run, outcome, expected):
    scores = {"local": None, "federated": None, "difference": 0.1, "interval": (-0.05, 0.25)}
    comparison = BaselineComparison(classes=("a",), patient_count=9, outcome=outcome, **scores)
    text = get_section_text(render_report(run, local_baseline={"north": comparison}), "gains")
    assert expected in text
    assert "+10.0 -5.0 to +25.0 too few patients" in text
    assert "test patients: south." in text


def test_report_subgroup_gap_flags_one_cell(run):
    per_class = {name: {"test_images": 8, "sensitivity": 0.5} for name in ("a", NAME)}
    scores = {"test_images": 16, "accuracy": 0.5, "per_class": per_class}
    groups = {"lower_group": "male", "higher_group": "female"}
    gap = SubgroupGap(class_name=NAME, lower_score=0.5, higher_score=0.9, **groups)
    subgroups = Subgroups(
        groups=dict.fromkeys(groups.values(), scores), gaps=[gap], left_out_images=0
    )
    html = render_report(run, subgroups={"sex": subgroups})
    assert f"Sensitivity for {NAME} was lower for sex" in get_section_text(html, "subgroups")
    assert (html.count(" flagged"), NAME in html) == (1, False)


def test_subgroup_with_too_few_patients_has_empty_cells(run):
    rows = [row for row in read_table(run, "subgroups") if row["suppressed"] == "1"]
    assert {(row["attribute"], row["value"], row["low"]) for row in rows} >= {("age", "", "")}
    text = get_section_text(run.report_path.read_text(), "subgroups")
    assert "under 40 too few patients" in text
    assert "female 16 " in text


def test_methods_paragraph_counts_only_training_sites(run):
    text = build_methods_paragraph(Ledger.open(run.directory).read_setup(), run.results)
    assert "federated learning at 2 sites" in text
    assert "held 40, 16 and 32 images" in text
    assert "The encoder was not updated" in text
    assert "differentially private" not in text


def test_tables_hold_values_of_results(run):
    pooled = next(row for row in read_table(run, "operating_points") if not row["site"])
    expected = run.results.operating_points[NAME].pooled.intervals["npv"][0]
    assert float(pooled["npv_low"]) == pytest.approx(expected, abs=1e-6)
    flow = [row for row in read_table(run, "patient_flow") if row["site"] == "north"]
    assert {row["split"]: int(row["patients"]) for row in flow} == PATIENT_COUNTS
    assert [row["site"] for row in read_table(run, "external_sites")] == ["west"]


@pytest.mark.parametrize("name", TABLES)
def test_table_rows_are_as_wide_as_header(run, name):
    assert len({len(row) for row in TABLES[name](run.results)}) == 1


@pytest.mark.parametrize(
    ("name", "columns"),
    [
        (
            "classes",
            "site,class,test_images,sensitivity,sensitivity_low,sensitivity_high,specificity,"
            "precision,f1,",
        ),
        (
            "sites",
            "site,test_images,accuracy,accuracy_low,accuracy_high,balanced_accuracy,"
            "majority_accuracy,",
        ),
    ],
)
def test_table_starts_with_released_columns(run, name, columns):
    assert (run.directory / "tables" / f"{name}.csv").read_text().startswith(columns)


def test_console_summary_shows_intervals_and_external_validation(run, capsys):
    console.show_results(run.results, run.directory)
    output = capsys.readouterr().out
    assert re.search(r"Balanced accuracy +[\d.]+% +95% CI", output)
    assert "External validation: On" in output
