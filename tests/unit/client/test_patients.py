"""How patients are determined, and what happens where they cannot be."""

import pytest
from PIL import Image

from support.exports import read_listing, write_files, write_sheet
from support.samples import RecordingCallback, make_image, run_simulation, write_classes
from support.scans import make_volume, write_series
from wardround.simulation.scenario import ScenarioBuilder
from wardround_client.config import SiteConfig, SiteDirectory
from wardround_client.data.listing import list_cases
from wardround_client.errors import SiteError
from wardround_client.readers.file_index import FileIndex
from wardround_client.readers.splits import assign_simulation_splits
from wardround_common.errors import DataError


def list_patients(path, **options):
    return [case.patient for case in read_listing(path, **options).cases]


def write_ids(root, heading, *ids):
    write_files(root, *(f"{index}.png" for index in range(len(ids))))
    rows = (f"{index}.png,a,{cell}" for index, cell in enumerate(ids))
    return write_sheet(root / "labels.csv", f"path,label,{heading}", *rows)


@pytest.mark.parametrize(
    "heading",
    [
        *("subject_id", "MRN", "pid", "Patient No.", "Patient #", "lesion_id", "PatID"),
        *("participant_id", "Subject", "anon_patient_id", "Medical Record Number", "case_id"),
    ],
)
def test_read_cases_patient_column_with_other_name_is_used(tmp_path, heading):
    assert list_patients(write_ids(tmp_path, heading, "07", "7", "8")) == ["7", "7", "8"]


@pytest.mark.parametrize("heading", ["Patient Age", "patient_sex", "pT", "lesion"])
def test_read_cases_similar_heading_is_not_a_patient_column(tmp_path, heading):
    assert list_patients(write_ids(tmp_path, heading, "1", "2")) == [None, None]


def test_read_cases_subject_and_lesion_columns_prefer_subject(tmp_path):
    sheet = write_ids(tmp_path, "lesion_id,subject_id", "1,s1", "2,s1", "3,s2")
    assert list_patients(sheet) == ["s1", "s1", "s2"]


@pytest.mark.parametrize(
    ("cell", "problem"),
    [
        *((cell, "exponent form") for cell in ("1.23457E+11", '"1,2E+11"', "4E+15")),
        *((cell, "missing value") for cell in ("NA", "n/a", "#N/A", "None")),
    ],
)
def test_read_cases_unusable_patient_id_is_refused_by_row(tmp_path, cell, problem):
    sheet = write_ids(tmp_path, "MRN", "12e4", cell)
    with pytest.raises(DataError, match=rf"1 in all\):\n.*row 3: its patient .* {problem}"):
        read_listing(sheet)
    assert list_patients(sheet, ignore_patient_ids=True) == [None, None]


@pytest.mark.parametrize(
    "pattern",
    [
        *("a/patient{}/{}.png", "a/Subject_0{}/visit{}/x.png", "a/2020/P0{}/{}.png"),
        *("a/patient{}_visit{}/x.png", "a/person{}_virus_{}.png", "a/sub-x{}_run-{}.png"),
    ],
)
def test_read_cases_patient_id_in_path_groups_images(tmp_path, pattern):
    write_files(tmp_path, pattern.format(1, 1), pattern.format(1, 2), pattern.format(2, 1))
    first, second, third = list_patients(tmp_path)
    assert first == second != third is not None


@pytest.mark.parametrize("pattern", ["a/pT{}/x.png", "a/slide_sub{}.png", "a/output{}/x.png"])
def test_read_cases_similar_path_is_not_a_patient_id(tmp_path, pattern):
    assert list_patients(write_files(tmp_path, pattern.format(1), pattern.format(2))) == [None] * 2


def test_read_cases_empty_lesion_id_is_unknown_patient(tmp_path):
    assert list_patients(write_ids(tmp_path, "lesion_id", "7", "")) == ["7", None]


@pytest.mark.parametrize("field", ["directory:2", "directory:-1", "filename:2"])
def test_read_cases_patient_mapped_to_path_field_groups_images(tmp_path, field):
    write_files(tmp_path, "a/071/x-71-1.png", "a/071/x-71-2.png", "a/85/x-85-1.png")
    assert list_patients(tmp_path, columns={"patient": field}) == ["71", "71", "85"]


def test_read_cases_path_without_mapped_field_is_refused(tmp_path):
    write_files(tmp_path, "a/71/1.png", "a/2.png")
    with pytest.raises(DataError, match=r"a/2\.png, with patient=directory:2"):
        read_listing(tmp_path, columns={"patient": "directory:2"})


def test_read_cases_class_directories_take_patients_from_metadata_sheet(tmp_path):
    write_files(tmp_path, "a/1.png", "a/2.png", "b/3.png")
    write_sheet(tmp_path / "info.csv", "file,Kennung", "1,x", "2,y", "3,x")
    assert list_patients(tmp_path, columns={"patient": "kennung"}) == ["x", "y", "x"]


@pytest.mark.parametrize(
    ("heading", "cells", "expected"),
    [
        ("subject_id", "123", ["d0", "d1", "d2"]),
        ("subject_id", "112", ["1", "1", "2"]),
        ("lesion_id", "112", ["d0", "d1", "d2"]),
        ("patient", "123", ["1", "2", "3"]),
    ],
)
def test_read_cases_dicom_ids_are_kept_unless_sheet_is_better(tmp_path, heading, cells, expected):
    for index in range(3):
        write_series(tmp_path / f"patient{index}", make_volume(index), patient=f"d{index}")
    rows = (f"patient{index},a,{cell}" for index, cell in enumerate(cells))
    sheet = write_sheet(tmp_path / "labels.csv", f"path,label,{heading}", *rows)
    assert list_patients(sheet) == expected


def test_read_cases_constant_dicom_id_is_refused_unless_ignored(tmp_path):
    for index, label in enumerate("aabb"):
        directory = tmp_path / label / str(index)
        write_series(directory, make_volume(index), patient="ANON", StudyInstanceUID=f"1.{index}")
    with pytest.raises(DataError, match="--ignore-patient-ids"):
        read_listing(tmp_path)
    assert list_patients(tmp_path, ignore_patient_ids=True) == [None] * 4


def test_read_cases_classes_that_are_patients_are_refused(tmp_path):
    write_classes(tmp_path / "named", ["Patient_01", "Patient_02", "Patient_03"], {"": 1})
    for name in ("smith", "jones", "patel"):
        write_series(tmp_path / "tagged" / name, make_volume(), patient=name[::-1])
    for layout in ("named", "tagged"):
        with pytest.raises(DataError, match="classes look like patients"):
            read_listing(tmp_path / layout)


@pytest.fixture
def unidentified(tmp_path):
    """An export whose patients are in an unrecognized column and directory level."""
    data = write_files(tmp_path / "data", "a/smith/1.png", "a/jones/2.png")
    write_sheet(data / "labels.csv", "path,label,Kennung", "1,a,x", "2,a,y")
    return data


def list_site_cases(data, **settings):
    config = SiteConfig(name="north", data=data, **settings)
    return list_cases(config, SiteDirectory(data.with_name("site"))).cases


def test_list_cases_without_patients_refuses_and_keeps_names_local(unidentified):
    with pytest.raises(SiteError, match=r"Kennung.*directory:2 \(such as 'jones'\)") as caught:
        list_site_cases(unidentified)
    released = caught.value.failure.model_dump_json()
    assert "ignore_patient_ids" in released
    assert not any(name in released for name in ("Kennung", "jones", str(unidentified)))


@pytest.mark.parametrize(
    "settings",
    [{"ignore_patient_ids": True}, {"evaluate_only": True}, {"columns": {"patient": "Kennung"}}],
)
def test_list_cases_with_operator_decision_succeeds(unidentified, settings):
    assert len(list_site_cases(unidentified, **settings)) == 2


def test_build_scenario_without_patients_notes_split_by_image(unidentified, tmp_path):
    builder = ScenarioBuilder({"seed": 0}, tmp_path, FileIndex(tmp_path / "index.json"))
    builder.build_scenario(unidentified, None, 1)
    (note,) = builder.notes
    assert "is split by image" in note
    assert "Unused columns: Kennung." in note


def write_rows(root, format_row, header="path,label,patient"):
    files = sorted(root.glob("**/*.png"))
    rows = (f"{file.relative_to(root)},{format_row(n, file)}" for n, file in enumerate(files))
    write_sheet(root / "labels.csv", header, *rows)


def test_simulation_splits_with_patients_depend_on_id_alone(tmp_path, read):
    data = write_classes(tmp_path / "data", "ab", {"": 45})

    def get_splits(seed):
        return {(case.patient, case.split) for case in assign_simulation_splits(read(data), seed)}

    write_rows(data, lambda n, file: f"{file.parent.name},{n % 30}")
    before = get_splits(0)
    assert (len(before), len({split for _, split in before})) == (30, 3)
    write_classes(data, "c", {"": 30})
    write_rows(data, lambda n, _: f"{'xy'[n % 2]},{n % 40:04}")
    assert before < get_splits(1)


def test_simulate_overlaps_and_unlabelled_files_are_reported_before_training(tmp_path):
    data = write_classes(tmp_path / "data", "ab")
    (data / "test" / "a" / "0.png").write_bytes((data / "train" / "a" / "0.png").read_bytes())

    def format_row(n, file):
        return f"{file.parent.name},{min(n, 54) if n != 55 else 0},{file.parts[-3]},{'NS'[n % 2]}"

    write_rows(data, format_row, "path,label,patient,split,hospital")
    Image.fromarray(make_image("a")).save(data / "forgotten.png")
    callback = RecordingCallback()
    run = run_simulation(data, tmp_path / "run", sites_by="Hospital", callback=callback)
    assert list(run.results.per_site) == ["N", "S"]
    early_events = "\n".join(callback.events).partition("Starting")[0]
    assert "Patients in more than one of train, val and test: 1" in early_events
    assert "Identical images in more than one of train, val and test: 1" in early_events
    assert "forgotten.png" in early_events
