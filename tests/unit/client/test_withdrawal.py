"""`wardround site withdraw`."""

import shutil

import pytest

from support.site_data import make_trained_site
from wardround_client.data.withdrawal import withdraw_patient
from wardround_client.errors import SiteError
from wardround_client.privacy.policy import make_job_guard
from wardround_common.io.atomic_write import write_file
from wardround_common.io.hashing import hash_file


@pytest.fixture
def site(tmp_path):
    return make_trained_site(tmp_path)


def read_all_files(directory):
    return b"".join(path.read_bytes() for path in directory.rglob("*") if path.is_file()).lower()


def test_cohorts_hold_no_patient_id(site):
    assert b"mrn" not in read_all_files(site.directory.cohorts)


def test_withdraw_purges_site_directory(site, command):
    directory = site.directory
    derived_paths = [directory.cache / name / "entry" for name in ("features", "checkpoints")]
    derived_paths += [directory.shelf / "entry", directory.contact_sheet]
    for path in derived_paths:
        write_file(path, b"derived")
    directory.log.write_text(f"{site.get_path(7)}: bad\npatient 'MRN7X'\npatient 'MRN17X'\n")
    identifiers = [b"mrn7x", b"scan-7.png", hash_file(site.get_path(7)).encode()]
    assert all(identifier in read_all_files(directory.root) for identifier in identifiers)
    status, output = command("site", "withdraw", directory.root, "MRN7X")
    assert (status, "ignored: 1." in output) == (0, True)
    assert not any(path.exists() for path in [*derived_paths, directory.cache / "images"])
    assert directory.log.read_text() == "patient 'MRN17X'\n"
    site.run_task()
    assert not any(identifier in read_all_files(directory.root) for identifier in identifiers)


@pytest.mark.parametrize("renew", [False, True])
def test_withdraw_keeps_class_training_without_patient(site, renew):
    withdraw_patient(site.directory, "MRN7X")
    inventory = site.run_task(renew)
    assert (inventory.train, inventory.left_out_patients) == (20, 9)
    assert 7 not in site.released["train"]


@pytest.mark.parametrize(("stored_id", "given_id"), [("007", "7"), ("7", " 007"), ("Ab1", "aB1")])
def test_withdraw_normalizes_id(site, stored_id, given_id):
    site.add(2, patient=stored_id)
    assert withdraw_patient(site.directory, given_id) == 2
    site.add(1, patient=stored_id)
    site.select()
    assert len(site.catalog.get_cases("a")) == 46


def test_withdraw_excludes_same_file_under_new_id(site):
    withdraw_patient(site.directory, "MRN7X")
    site.rows[7] = ("other", "train")
    site.write_sheet()
    site.select()
    assert len(site.catalog.get_cases("a")) == 45


def test_withdraw_without_data_purges_cohorts(site):
    digest = hash_file(site.get_path(7)).encode()
    shutil.rmtree(site.data)
    for _ in range(2):
        assert withdraw_patient(site.directory, "MRN7X") == 0
    assert digest not in read_all_files(site.directory.root)


def test_withdraw_unknown_id_fails_without_suggestion(site, command):
    status, output = command("site", "withdraw", site.directory.root, "MRN7")
    assert (status, "No patient" in output, output.casefold().count("mrn")) == (1, True, 1)
    assert (site.directory.cache / "images").exists()


def test_withdrawn_images_do_not_count_toward_max_missing(tmp_path):
    site = make_trained_site(tmp_path, max_missing=0)
    withdraw_patient(site.directory, "MRN7X")
    assert site.run_task().train == 20


def test_withdraw_of_test_patient_keeps_stored_covariances(site):
    write_file(site.directory.shelf / "entry", b"derived")
    withdraw_patient(site.directory, "MRN45X")
    assert (site.directory.shelf / "entry").exists()


def test_withdraw_after_inventory_blocks_release(site):
    inventory = site.select()
    withdraw_patient(site.directory, "MRN7X")
    with pytest.raises(SiteError, match="withdrawn during the run"):
        site.release(inventory)


def test_withdraw_during_job_stops_job_and_deletes_its_files(site):
    config = site.directory.read_config()
    guard = make_job_guard(config, site.directory)
    withdraw_patient(site.directory, "MRN7X")
    write_file(checkpoint := site.directory.cache / "checkpoints" / "entry", b"derived")
    with pytest.raises(SiteError, match="changed during the job"):
        guard()
    assert not checkpoint.exists()
    make_job_guard(config, site.directory)()
