"""Reading attributes, mapping them to subgroups, and suppressing small subgroups."""

import numpy as np
import pytest

from support.exports import read_listing, write_files, write_sheet
from support.scans import write_dicom
from wardround_client.privacy.subgroup_cells import NO_GROUP, round_variances, suppress_subgroups
from wardround_client.readers.attributes import attach_attributes, read_attributes
from wardround_client.readers.options import ReaderOptions
from wardround_client.readers.partition_file import write_partition
from wardround_common.evidence.subgroups import parse_subgroups

NAMES = ["sex", "age"]


def read_columns(path):
    return read_attributes(path, ReaderOptions(), read_listing(path).cases, NAMES)


def test_read_attributes_joins_sheet_beside_class_directories(tmp_path):
    write_files(tmp_path, "a/1.png", "b/2.png")
    write_sheet(tmp_path / "meta.csv", "file,Patient Gender,Patient Age", "1.png,F,71", "2.png,M,")
    assert read_columns(tmp_path) == [["F", "M"], ["71", ""]]


def test_read_attributes_without_sheet_reads_dicom_tags(tmp_path):
    (tmp_path / "a").mkdir()
    write_dicom(tmp_path / "a/1.dcm", np.ones((8, 8), np.uint16), PatientSex="F", PatientAge="045Y")
    assert read_columns(tmp_path) == [["F"], ["045Y"]]


def test_read_attributes_reads_picai_marksheet(tmp_path):
    write_files(tmp_path, "10000/10000_1000000_t2w.mha")
    lines = ("patient_id,study_id,patient_age,case_csPCa", "10000,1000000,73,NO")
    write_sheet(tmp_path / "marksheet.csv", *lines)
    assert read_columns(tmp_path) == [[""], ["73"]]


def test_partition_file_keeps_attached_attributes(tmp_path):
    data = tmp_path / "data"
    write_files(data, "1.png")
    write_sheet(data / "labels.csv", "path,label,sex,age", "1.png,a,male,50")
    cases = attach_attributes(data, ReaderOptions(), read_listing(data).cases, NAMES)
    write_partition(tmp_path / "north.share", cases)
    assert read_columns(tmp_path / "north.share") == [["male"], ["50"]]


@pytest.mark.parametrize(
    ("subgroups", "text", "expected"),
    [
        (["sex"], "F", "female"),
        (["Sex"], " Male", "male"),
        (["sex"], "O", None),
        (["age"], "060Y", "60 to under 80"),
        (["age"], "090M", "under 40"),
        (["age"], "", None),
        ({"bmi": [25, 30]}, "30,5", "30 and over"),
        ({"scanner": ["GE", "Philips"]}, "philips", "Philips"),
    ],
)
def test_find_group_maps_text_to_subgroup(subgroups, text, expected):
    (attribute,) = parse_subgroups(subgroups)
    assert dict(enumerate(attribute.list_groups())).get(attribute.find_group(text)) == expected


@pytest.mark.parametrize(
    ("subgroups", "message"),
    [
        (["scanner"], "needs its values or band edges"),
        ({"age": [60, 40]}, "must increase"),
        ({"sex": ["F", "female"]}, "must be distinct"),
    ],
)
def test_parse_subgroups_refuses_invalid_levels(subgroups, message):
    with pytest.raises(ValueError, match=message):
        parse_subgroups(subgroups)


@pytest.mark.parametrize(
    ("groups", "expected"),
    [
        (["000111"], ["000111"]),
        (["0000111122"], ["----1111--"]),
        (["0001111-"], ["---1111-"]),
        (["00001111", "00110011"], ["00001111", "00110011"]),
        (["00001111", "00011111"], ["00001111", "--------"]),
        (["00001111", "11110000"], ["00001111", "11110000"]),
    ],
    ids=["large", "small", "missing", "crossed", "nearly equal", "equal"],
)
def test_suppress_subgroups_leaves_no_figure_or_difference_below_floor(groups, expected):
    def parse_rows(rows):
        return np.array([[NO_GROUP if char == "-" else int(char) for char in row] for row in rows])

    actual = suppress_subgroups(np.arange(len(groups[0])), parse_rows(groups), floor=3)
    assert actual.tolist() == parse_rows(expected).tolist()


def test_suppress_subgroups_counts_patients_not_images():
    actual = suppress_subgroups(np.array([0, 0, 0, 1, 2, 3]), np.array([[0, 0, 0, 1, 1, 1]]), 3)
    assert (actual == NO_GROUP).all()


def test_round_variances_changes_values_by_under_five_percent():
    variances = np.append(0, np.geomspace(1e-9, 1e-3, 1000))
    rounded = round_variances(variances)
    np.testing.assert_allclose(rounded, variances, rtol=0.045)
    assert len(set(rounded)) < 170
