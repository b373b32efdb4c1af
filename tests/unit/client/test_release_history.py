"""Two releases of a split are identical, or differ by at least the floor."""

import json
import random
import shutil
import tarfile
from pathlib import Path

import pytest

from support.site_data import SPEC, EditableSite, make_trained_site
from wardround_client.config import SiteDirectory
from wardround_client.data.catalog import Catalog
from wardround_client.data.snapshots import SnapshotStore
from wardround_client.data.withdrawal import withdraw_patient
from wardround_client.errors import SiteError
from wardround_client.readers.decoding import CaseDecoder
from wardround_common.protocol.inventory import ClassRequest, describe_withholding


@pytest.fixture
def site(tmp_path):
    return make_trained_site(tmp_path)


def test_inventory_with_repeat_scans_counts_patients(site):
    site.add(12, patient="MRN0X")
    site.add(10)
    inventory = site.run_task()
    assert (inventory.train, inventory.train_patients) == (52, 40)
    assert (inventory.val_patients, inventory.test_patients) == (8, 8)


@pytest.mark.parametrize("has_new_ids", [False, True])
def test_reexport_with_one_new_scan_defers_only_that_scan(site, has_new_ids):
    site.export(range(10), has_new_ids=has_new_ids)
    site.add(1)
    inventory = site.run_task()
    assert site.released["train"] == set(range(30))
    assert (inventory.held_back, inventory.left_out_patients) == (True, 0)


def test_reexport_with_new_ids_keeps_hash_splits(tmp_path):
    site = EditableSite(tmp_path, has_splits=False)
    indices = site.add(40)
    site.run_task()
    expected = site.released
    site.export(indices, has_new_ids=True)
    for _ in range(2):
        site.run_task()
        assert site.released == expected


def test_reexport_of_pinned_images_keeps_them_all(site):
    site.export(range(46))
    site.add(20)
    site.run_task(renew=False)
    assert site.released["train"] == set(range(30))


def test_copies_with_one_new_scan_are_deferred(site):
    for index, copy_index in zip(range(30), site.add(30), strict=True):
        shutil.copy(site.get_path(index), site.get_path(copy_index))
    (new_index,) = site.add(1)
    site.run_task()
    assert new_index not in site.released["train"]
    assert len(site.released["train"]) == 30


@pytest.mark.parametrize("cause", ["lossy export", "reader version"])
def test_unmatched_reexport_with_one_new_scan_counts_net_change(tmp_path, monkeypatch, cause):
    site = make_trained_site(tmp_path, max_missing=0.5)
    site.export(range(10), is_lossy=cause == "lossy export")
    if cause == "reader version":
        monkeypatch.setattr("wardround_client.data.catalog.READER_VERSION", -1)
    site.add(1)
    assert site.run_task().left_out_patients == 9
    assert len(site.released["train"] ^ set(range(30))) == 10


def test_inventory_decodes_only_new_files(site, monkeypatch):
    site.export([3])
    paths, open_case = [], CaseDecoder.open
    monkeypatch.setattr(CaseDecoder, "open", lambda d, c: paths.append(c.path) or open_case(d, c))
    site.select()
    assert paths == [str(site.get_path(3))]


def test_release_under_other_rendering_ignores_stored_pixel_digests(site):
    site.export([3])
    with pytest.raises(SiteError, match="small-change"):
        site.release(site.select(), spec=SPEC.model_copy(update={"image_size": 64}))


@pytest.mark.parametrize("renew", [False, True])
def test_deleted_patient_leaves_out_minimum_and_repeats_choice(site, renew):
    site.remove([0])
    inventory = site.run_task(renew)
    assert (inventory.train, inventory.left_out_patients, inventory.withheld) == (20, 9, None)
    assert "9 patients left out" in describe_withholding(inventory, 10)
    assert site.run_task(renew) == inventory


@pytest.mark.parametrize("renew", [False, True])
def test_second_deletion_brings_back_left_out_patients(site, renew):
    site.remove([0])
    site.run_task()
    site.remove([min(site.released["train"])])
    assert site.run_task(renew).train == 20


def test_enough_new_patients_bring_back_all_left_out_patients(site):
    site.remove([0])
    site.run_task()
    site.add(11)
    inventory = site.run_task()
    assert (inventory.train, inventory.left_out_patients) == (40, 0)


def test_deletion_in_small_class_withholds_training(tmp_path):
    site = make_trained_site(tmp_path, floor=16)
    site.remove([0])
    inventory = site.run_task()
    assert (inventory.withheld, inventory.train, inventory.test) == ("small-change", 0, 8)


def test_deleted_test_patient_applies_evaluation_floor(site):
    site.remove([45])
    inventory = site.run_task()
    assert (inventory.train, inventory.val, inventory.test) == (30, 8, 5)


@pytest.mark.parametrize("split", ["train", "test"])
@pytest.mark.parametrize("is_reported", [False, True])
def test_two_offered_snapshots_one_patient_apart_are_not_both_released(
    tmp_path, split, is_reported
):
    site = EditableSite(tmp_path)
    site.add(12, split)
    site.add(3, "val")
    site.add(12, "test" if split == "train" else "train")
    first = site.select()
    site.add(1, split)
    second = site.select()
    site.release(first, split)
    if is_reported:
        site.manifests = [first.manifest, second.manifest]
        site.select()
    with pytest.raises(SiteError, match=r"small-change|evaluation_floor"):
        site.release(second, split)


class TestRestoredDirectory:
    @pytest.fixture
    def latest_cohorts(self, site, tmp_path):
        """Restore cohorts/ from before the second task, and add one scan."""
        shutil.copytree(site.directory.cohorts, tmp_path / "older")
        site.add(10)
        site.run_task()
        latest = site.directory.cohorts.rename(tmp_path / "latest")
        (tmp_path / "older").rename(site.directory.cohorts)
        site.add(1)
        return latest

    def test_unknown_manifest_withholds_and_names_recovery(self, site, latest_cohorts):
        inventory = site.select()
        assert (inventory.withheld, inventory.train) == ("unknown-history", 0)
        assert "restore cohorts/" in describe_withholding(inventory, 10)
        with pytest.raises(SiteError, match="unknown-history"):
            site.release(inventory)

    def test_unknown_manifest_withholds_when_no_longer_reported(self, site, latest_cohorts):
        site.select()
        assert site.select(reports_history=False).withheld == "unknown-history"

    def test_unknown_earlier_manifest_withholds(self, site, latest_cohorts):
        site.manifests.reverse()
        assert site.select().withheld == "unknown-history"

    def test_restored_cohorts_resume_training(self, site, latest_cohorts):
        site.select()
        shutil.copytree(latest_cohorts, site.directory.cohorts, dirs_exist_ok=True)
        inventory = site.run_task()
        assert (inventory.train, inventory.held_back) == (40, True)

    def test_reproduced_manifest_counts_as_released(self, site, latest_cohorts):
        site.select()
        site.remove([max(site.rows)])
        assert site.select().manifest == site.manifests[-1]
        site.add(1)
        inventory = site.select(reports_history=False)
        assert (inventory.train, inventory.held_back) == (40, True)

    def test_accept_history_loss_resumes_training(self, site, latest_cohorts, command):
        site.select()
        status, output = command("site", "accept-history-loss", site.directory.root, "--yes")
        assert (status, "images of: a." in output) == (0, True)
        assert site.run_task().train == 41


def test_corrupt_snapshot_is_rebuilt_from_data(site):
    (site.directory.cohorts / f"{site.manifests[0]}.json").write_bytes(b"")
    assert site.run_task().train == 30


def test_corrupt_history_is_an_error(site):
    next(site.directory.cohorts.glob("history-*")).write_bytes(b"")
    with pytest.raises(SiteError, match="corrupt"):
        site.select()


def test_migration_hashes_patient_ids_and_keeps_manifests(tmp_path):
    with tarfile.open(Path(__file__).parents[2] / "fixtures/deployment-0.4.0.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    directory = SiteDirectory(tmp_path / "refresh" / "north")
    stored = {path.stem: json.loads(path.read_text()) for path in directory.cohorts.iterdir()}
    releases = stored.pop("released")
    catalog = Catalog(directory.read_config(), directory)
    assert not any("patient" in path.read_text() for path in directory.cohorts.iterdir())
    store = SnapshotStore(directory)
    hash_unit = store.load_pseudonyms().hash_unit
    for manifest, content in stored.items():
        assert store.load_snapshot(content["key"], manifest).images == {
            split: [(digest, hash_unit(unit)) for digest, unit in pairs]
            for split, pairs in content["images"].items()
        }
    assert len(releases) == 2
    for key, manifests in releases.items():
        assert list(store.load_history(key).released["train"]) == manifests
        assert catalog.select_snapshot(ClassRequest(name=key)).manifest == manifests[-1]


@pytest.mark.parametrize("seed", range(4))
def test_random_changes_never_release_small_difference(tmp_path, seed):
    rng, floors = random.Random(seed), {"train": 4, "val": 2, "test": 2}
    site = make_trained_site(tmp_path, floor=4, evaluation_floor=2, max_missing=1)
    history, withdrawn = [site.released], set()
    for _ in range(10):
        for action in rng.sample(["add", "repeat scan", "remove", "export", "withdraw"], 2):
            indices = rng.sample(sorted(site.rows.keys() - withdrawn), rng.randint(1, 5))
            patient, split = site.rows[indices[0]]
            siblings = {index for index, row in site.rows.items() if row[0] == patient}
            if action == "add":
                site.add(len(indices), split)
            elif action == "repeat scan":
                for index in site.add(len(indices), split, patient):
                    site.true_patients[index] = site.true_patients[indices[0]]
            elif action == "remove":
                site.remove(indices[:2])
            elif action == "export":
                is_lossy, has_new_ids = rng.random() < 0.5, rng.random() < 0.5
                site.export(indices, is_lossy)
                site.export(siblings, has_new_ids=has_new_ids)
            else:
                withdraw_patient(site.directory, patient)
                withdrawn |= siblings
        assert site.run_task(renew=rng.random() < 0.7).withheld is None
        for split, released in site.released.items():
            assert not released & withdrawn
            for earlier in filter(None, (entry[split] for entry in history if released)):
                changed = {site.true_patients[index] for index in released ^ earlier}
                assert not 0 < len(changed) < floors[split]
        history.append(site.released)
