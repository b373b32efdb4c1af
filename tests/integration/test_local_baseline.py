"""Each site's comparison with its local baseline, and the report that stays at the site."""

import base64
import io
import re

import numpy as np
import pytest
from PIL import Image

from support.in_process_federation import InProcessFederation
from support.samples import make_image
from support.site_data import make_trained_site
from wardround_client.data.withdrawal import withdraw_patient

HOSTILE_NAME = "<img src=x onerror=alert(1)>.png"


def read_report(hospitals, site):
    return hospitals.sites[site].report.read_text()


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    """North has one mislabelled test image, south one small class, and east only one class."""
    hospitals = InProcessFederation(tmp_path_factory.mktemp("baseline"))
    hospitals.add_site("east")
    path = hospitals.get_data_path("north") / "test" / "b" / HOSTILE_NAME
    Image.fromarray(make_image("a", "mislabelled")).save(path)
    hospitals.remove_images("d", 5, "south", "test")
    results = hospitals.run(("north", "ab"), ("south", "acd"), ("east", "c"), method="frozen")
    return hospitals, results


def test_only_last_task_compares_sites_with_two_classes(finished):
    entries = finished[0].ledger.read_tasks()
    assert [list(entry.local_baseline) for entry in entries] == [[], [], ["north", "south"]]
    assert "Not measured" in read_report(finished[0], "east")


def test_federated_figure_equals_sites_published_balanced_accuracy(finished):
    hospitals, results = finished
    comparison = hospitals.ledger.read_tasks()[-1].local_baseline["north"]
    assert comparison.federated == pytest.approx(results.per_site["north"].balanced_accuracy)
    assert comparison.local == pytest.approx((1 + 6 / 7) / 2)
    expected_difference = comparison.federated - comparison.local
    assert comparison.difference == pytest.approx(expected_difference, abs=1e-3)
    assert (comparison.patient_count, comparison.outcome) == (13, "inconclusive")
    assert "No measurable gain" in read_report(hospitals, "north")


def test_site_with_suppressed_class_returns_only_difference(finished):
    comparison = finished[0].ledger.read_tasks()[-1].local_baseline["south"]
    assert (comparison.classes, comparison.local, comparison.federated) == (("a", "c"), None, None)


def test_site_report_shows_misclassified_image_with_escaped_name(finished):
    hospitals, _ = finished
    html = read_report(hospitals, "north")
    assert HOSTILE_NAME not in html
    (figure,) = (text for text in html.split("<figure>") if "&lt;img src=x onerror" in text)
    assert "Labelled <b>b</b><br>Predicted <b>a</b>" in figure
    thumbnail = Image.open(io.BytesIO(base64.b64decode(re.search('base64,(.*?)"', figure)[1])))
    pixels = (np.ravel(thumbnail.convert("L")), make_image("a", "mislabelled").mean(axis=2).ravel())
    assert np.corrcoef(*pixels)[0, 1] > 0.8
    assert b"onerror" not in (hospitals.root / "ledger.sqlite").read_bytes()


def test_withdraw_deletes_site_report(tmp_path):
    directory = make_trained_site(tmp_path).directory
    directory.report.write_text("scan-7.png")
    withdraw_patient(directory, "MRN7X")
    assert not directory.report.exists()
