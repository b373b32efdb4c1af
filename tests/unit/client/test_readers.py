import io
import shutil
import tarfile
import threading
from collections import Counter
from http.server import BaseHTTPRequestHandler, HTTPServer

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from support.exports import read_listing, write_files
from support.samples import make_image, make_plan_keys, write_classes
from wardround.simulation import datasets
from wardround.simulation.partitioning import partition_cases
from wardround.simulation.scenario import ScenarioBuilder
from wardround_client.readers import decoding, read_unlabelled
from wardround_client.readers.case import Case
from wardround_client.readers.file_index import FileIndex
from wardround_client.readers.splits import assign_simulation_splits
from wardround_common.errors import DataError
from wardround_common.plan import make_plan


def summarize_cases(cases):
    return sorted((case.label, case.split, case.digest) for case in cases)


def test_read_cases_other_spelling_and_system_files_give_same_cases(images, read, tmp_path):
    export = tmp_path / "export"
    spelling = {"train": "Training", "val": "VALID", "test": "Test"}
    for file in images.glob("*/*/*"):
        directory = export / file.parent.name / spelling[file.parent.parent.name] / "visit 1"
        directory.mkdir(parents=True, exist_ok=True)
        shutil.copy(file, directory / f"scan {file.stem}.PNG")
        for name in (".DS_Store", "Thumbs.db", "._scan.png", "notes.txt"):
            (directory / name).write_text("x")
    (export / "__MACOSX").mkdir()
    (export / "__MACOSX" / "x.png").touch()
    (export / "DICOMDIR").touch()
    assert summarize_cases(read(export)) == summarize_cases(read(images))


@pytest.mark.parametrize(
    ("stray", "message"), [("x.png", "in no class directory"), ("extra/x.png", "but these are not")]
)
def test_read_cases_misplaced_image_is_refused(read, tmp_path, stray, message):
    data = write_classes(tmp_path / "data", "a", {"train": 1})
    (data / stray).parent.mkdir(exist_ok=True)
    (data / stray).touch()
    with pytest.raises(DataError, match=f"(?s){message}.*{stray}"):
        read(data)


def test_read_cases_link_loop_is_refused(read, tmp_path):
    data = write_classes(tmp_path / "data", "a", {"train": 1})
    (data / "train" / "a" / "loop").symlink_to(data / "train" / "a")
    with pytest.raises(DataError, match="loop"):
        read(data)


@given(st.integers(0, 99), st.integers(1, 60), st.sampled_from([None, "train"]))
def test_simulation_splits_without_patients_depend_on_seed_and_content(seed, count, split):
    cases = [Case(f"{n}-{copy}", "a", split, str(n)) for n in range(count) for copy in "xy"]
    assigned = assign_simulation_splits(cases, seed)
    splits = {case.digest: case.split for case in assigned}
    assert all(
        splits[case.digest] == case.split for case in assign_simulation_splits(cases[::-1], seed)
    )
    sizes = Counter(splits.values())
    assert (sizes["test"], sizes["val"]) == (count // 5, count * 15 // 100)


def test_simulation_splits_given_test_split_is_kept():
    cases = [Case(str(n), "a", "test" if n < 5 else "train", str(n)) for n in range(45)]
    assigned = assign_simulation_splits(cases, 0)
    assert assigned[:5] == cases[:5]
    assert Counter(case.split for case in assigned) == {"test": 5, "val": 6, "train": 34}
    assert assigned != assign_simulation_splits(cases, 1)


@given(st.integers(0, 99), st.integers(1, 6), st.integers(0, 80), st.booleans())
def test_partition_cases_any_plan_gives_each_image_one_site(seed, site_count, count, unevenly):
    plan = make_plan(make_plan_keys(*((f"s{n}", "a") for n in range(site_count)), seed=seed))
    cases = [
        Case(f"{n}{label}", label, "train", f"{n}{label}") for n in range(count) for label in "az"
    ]
    partitions = partition_cases(cases, plan, unevenly=unevenly).values()
    assert summarize_cases(
        case for partition in partitions for case in partition
    ) == summarize_cases(cases[::2])
    assert count < 3 * site_count or min(map(len, partitions)) >= 3


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x": np.zeros(3)}, "needs train_images"),
        ({"train_images": np.zeros((2, 8, 8))}, "no array train_labels"),
        ({"train_images": np.zeros((2, 8)), "train_labels": np.zeros(2)}, "Save numbers"),
        ({"train_images": np.zeros((2, 8, 8)), "train_labels": np.zeros((2, 5))}, "one label for"),
        ({"train_images": np.zeros((2, 8, 8)), "train_labels": np.array([{}, {}])}, "allow_pickle"),
    ],
)
def test_read_cases_invalid_npz_names_cause(read, tmp_path, arrays, message):
    np.savez(tmp_path / "x.npz", **arrays)
    with pytest.raises(DataError, match=message):
        read(tmp_path / "x.npz")


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    return tmp_path


def test_fetch_dataset_failed_download_names_target_path(home, monkeypatch):
    from medmnist import INFO

    with HTTPServer(("127.0.0.1", 0), BaseHTTPRequestHandler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setitem(INFO["bloodmnist"], "url", f"http://127.0.0.1:{server.server_port}/x")
        with pytest.raises(DataError, match=r"save it as .*/\.medmnist/bloodmnist\.npz"):
            datasets.fetch_dataset("BloodMNIST")
        server.shutdown()
    (home / ".medmnist" / "bloodmnist.npz").touch()
    path, names = datasets.fetch_dataset("bloodmnist")
    assert (path.parent.name, names["3"]) == (".medmnist", "immature granulocytes")


def test_fetch_dataset_cifar10_reads_binary_edition(home, read):
    image = make_image("cat")
    record = bytes([3]) + image.transpose(2, 0, 1).tobytes()
    (directory := home / ".cache" / "wardround").mkdir(parents=True)
    with tarfile.open(directory / "cifar-10-binary.tar.gz", "w:gz") as tar:
        for name in [*(f"data_batch_{n}" for n in range(1, 6)), "test_batch"]:
            member = tarfile.TarInfo(f"cifar-10-batches-bin/{name}.bin")
            member.size = len(record)
            tar.addfile(member, io.BytesIO(record))
    path, names = datasets.fetch_dataset("cifar10")
    cases = read(path)
    assert Counter((names[c.label], c.split) for c in cases) == {
        ("cat", "train"): 5,
        ("cat", "test"): 1,
    }
    assert (decoding.CaseDecoder().open(cases[0]).values == image).all()


def test_fetch_dataset_class_name_with_comma_keeps_both_parts(home):
    (home / ".medmnist").mkdir()
    (home / ".medmnist" / "breastmnist.npz").touch()
    assert datasets.fetch_dataset("breastmnist")[1] == {"0": "malignant", "1": "normal or benign"}


def list_names(cases):
    return sorted(case.path.rpartition("/")[2] for case in cases)


@pytest.mark.parametrize(
    "mask",
    [
        *("1_mask.png", "1_MASK_2.png", "1-mask.tif", "mask_1.png", "1_segmentation.png"),
        *("1_seg.png", "1_gt.png", "masks/1.png", "GT/1.png", "1_label.nii.gz"),
    ],
)
def test_scan_directory_mask_beside_image_is_skipped_and_reported(tmp_path, mask):
    write_files(tmp_path, "a/1.png", f"a/{mask}")
    listing = read_listing(tmp_path)
    assert list_names(listing.cases) == list_names(read_unlabelled([tmp_path], None)) == ["1.png"]
    assert f"masks: {tmp_path}/a/{mask}" in listing.notes[0]


@pytest.mark.parametrize(
    "names",
    [
        ("mask/mask_1.png", "mask/mask_2.png", "no mask/1.png"),
        ("a/liver_seg4.png", "a/unmasked.png", "a/2.png"),
    ],
)
def test_scan_directory_image_with_mask_like_name_is_kept(tmp_path, names):
    assert len(read_listing(write_files(tmp_path, *names)).cases) == 3


@pytest.mark.parametrize("archive", ["study.zip", "a/study.tar.gz", "a/1.dcm.gz", "x.zip.001"])
def test_readers_archive_in_data_ask_to_extract_it(tmp_path, archive):
    write_files(tmp_path, "a/2.png", archive)
    for path in (tmp_path, tmp_path / archive):
        for read_path in (read_listing, lambda path: read_unlabelled([path], None)):
            with pytest.raises(DataError, match=f"{archive} is an archive. Extract it"):
                read_path(path)


def test_read_cases_archive_beside_extracted_directory_is_ignored(tmp_path):
    assert len(read_listing(write_files(tmp_path, "a/1.png", "a.zip")).cases) == 1


@pytest.mark.parametrize("names", [("images_part_1", "images_part_2"), ("images", "masks")])
def test_read_cases_storage_directories_are_refused_as_classes(tmp_path, names):
    with pytest.raises(DataError, match="are not classes"):
        read_listing(write_files(tmp_path, *(f"{name}/1.png" for name in names)))


def test_read_cases_split_directory_with_suffix_gives_split(tmp_path):
    cases = read_listing(write_files(tmp_path, "test_set/a/1.png", "TrainingSet/b/1.png")).cases
    assert {(case.label, case.split) for case in cases} == {("a", "test"), ("b", "train")}


@pytest.mark.parametrize("field", ["directory:3", "directory:-1", "filename:1"])
def test_read_cases_label_mapped_to_path_field_gives_classes(tmp_path, field):
    write_files(tmp_path, "export/train/cat/cat.1.png", "export/test/dog/dog.1.png")
    cases = read_listing(tmp_path, columns={"label": field}).cases
    assert {(case.label, case.split) for case in cases} == {("cat", "train"), ("dog", "test")}


def test_read_cases_identical_images_with_two_labels_are_reported(tmp_path):
    write_files(tmp_path, "a/1.png", "b/2.png")
    shutil.copy(tmp_path / "a/1.png", tmp_path / "b/copy.png")
    (note,) = read_listing(tmp_path).notes
    assert note.startswith("Identical images with different labels: 1.")


def test_build_scenario_identical_images_across_sites_and_splits_are_reported(tmp_path):
    sites = {name: write_files(tmp_path / name, f"{name}/a/1.png") for name in ("train", "test")}
    shutil.copy(tmp_path / "train/train/a/1.png", tmp_path / "test/test/a/1.png")
    builder = ScenarioBuilder({"seed": 0}, tmp_path, FileIndex(tmp_path / "index.json"))
    builder.build_scenario(None, None, sites)
    assert "Identical images at more than one site: 1" in "".join(builder.notes)
    assert "Identical images in more than one of train, val and test: 1" in "".join(builder.notes)


@pytest.mark.parametrize("content", [b"", b"\0\0\0", b'{"a": [', b"[1]", b"\xff"])
def test_file_index_corrupt_cache_is_rebuilt(images, read, tmp_path, content):
    expected = read(images)
    (tmp_path / "fingerprints.json").write_bytes(content)
    assert read(images) == expected
