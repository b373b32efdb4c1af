"""Label sheets: their formats, columns, labels and paths, and which sheet is used."""

import shutil

import openpyxl
import pytest

from support.exports import count_labels, read_listing, write_files, write_sheet
from support.scans import make_volume, write_series
from wardround_client.readers import read_unlabelled
from wardround_common.errors import DataError
from wardround_common.names import normalize_name

CLEAN = "path,label,patient,split\nscans/007.png,normal,007,train\nscans/b.png,1,12,test\n"


@pytest.fixture
def export(tmp_path):
    return write_files(tmp_path / "export", "scans/007.png", "scans/b.png")


def summarize_cases(cases):
    return [
        (case.path.split("/")[-1], normalize_name(case.label), case.patient, case.split)
        for case in cases
    ]


EXPECTED = [("007.png", "normal", "7", "train"), ("b.png", "1", "12", "test")]


@pytest.mark.parametrize(
    "sheet",
    [
        CLEAN,
        CLEAN.replace(",", ";"),
        CLEAN.replace(",", "\t"),
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.upper(),
        CLEAN.replace(",", " , "),
        CLEAN.replace("\n", "\n\n,,,\n"),
        'Export; made "today", by the archive\n\n' + CLEAN,
        "sep=;\n" + CLEAN.replace(",", ";"),
        CLEAN.replace("scans/", "C:\\Users\\x\\export\\scans\\"),
        CLEAN.replace("scans/", ".\\scans\\"),
        CLEAN.replace("007", "7").replace(".png", ""),
        CLEAN.replace(",1,12,", ",1.0,12.0,"),
        CLEAN.replace("path,label,patient", "File Name,Class,Patient_ID").replace(
            "train", "Training"
        ),
        CLEAN + CLEAN,
        CLEAN.replace("normal", "normal\0\0"),
    ],
)
def test_read_cases_sheet_variant_matches_clean_sheet(export, read, sheet):
    (export / "Labels.CSV").write_bytes(sheet.encode())
    assert summarize_cases(read(export)) == EXPECTED


def test_read_cases_xlsx_with_mapped_columns_matches_clean_sheet(export, read):
    book = openpyxl.Workbook()
    book.active.append(["Read me first"])
    sheet = book.create_sheet()
    for row in [
        ["Study"],
        [],
        ["Bild", "Befund", "patient", "split"],
        ["scans/7", "o.B.", 7, "train"],
        ["scans/b.png", 1.0, 12, "test"],
    ]:
        sheet.append(row)
    book.save(export / "befunde.xlsx")
    options = {"columns": {"path": "bild", "label": "Befund"}, "labels": {"O.B.": "normal"}}
    assert summarize_cases(read(export / "befunde.xlsx", **options)) == EXPECTED


@pytest.mark.parametrize(
    ("sheet", "problem"),
    [
        (CLEAN.replace("normal", ""), "row 2: its label is empty"),
        (CLEAN.replace(",12,", ",,"), "row 3: its patient is empty"),
        (CLEAN.replace("test", "holdout"), "row 3: its split is 'holdout'"),
        (
            CLEAN.replace("b.png", "c.png").replace("007.", "8."),
            r"(?s)row 2: scans/8.png is not in.*row 3",
        ),
        (CLEAN.replace("scans/b", "other/scans/b"), "row 3: other/scans/b.png is not in"),
        (CLEAN + "scans/b.png,normal,12,test", "row 4: it names the same file as row 3"),
        (CLEAN.replace("normal", "mild, left"), "row 2: it has more cells"),
        (
            CLEAN.replace("label", "Befund"),
            "columns are: path, Befund.*--column label=NAME",
        ),
        (CLEAN.replace("patient", "Label"), "two columns named 'label'"),
        (CLEAN.replace("normal", "ödem"), "Save it as CSV UTF-8"),
        (CLEAN.replace("12", "7"), "All 2 images have the patient id '7'"),
    ],
)
def test_read_cases_invalid_sheet_names_row_and_cause(export, read, sheet, problem):
    (export / "labels.csv").write_bytes(sheet.encode("cp1252"))
    with pytest.raises(DataError, match=problem):
        read(export)


def write_labels(root, header, *rows, name="labels.csv"):
    """Write the images 0.png, 1.png and so on, and a sheet in which `rows` follow their names."""
    write_files(root, *(f"{index}.png" for index in range(len(rows))))
    return write_sheet(root / name, header, *(f"{n}.png,{row}" for n, row in enumerate(rows)))


def list_labels(path, **options):
    return [case.label for case in read_listing(path, **options).cases]


@pytest.mark.parametrize("heading", ["set", "Subset", "PARTITION", "data_split", "Usage"])
def test_read_cases_split_column_with_other_name_is_used(tmp_path, heading):
    sheet = write_labels(tmp_path, f"path,label,{heading}", "a,Train", "a,valid", "a,test")
    assert [case.split for case in read_listing(sheet).cases] == ["train", "val", "test"]


def test_read_cases_set_column_without_split_names_is_unused(tmp_path):
    listing = read_listing(write_labels(tmp_path, "path,label,set", "a,left", "a,right"))
    assert (listing.unused_columns, listing.cases[0].split) == (["set"], None)


@pytest.mark.parametrize(
    ("patients", "expected"), [("12", ["test", "train"]), ("11", [None, None])]
)
def test_read_cases_split_directories_are_used_unless_they_share_a_patient(
    tmp_path, patients, expected
):
    write_files(tmp_path, "test/1.png", "train/2.png", "train/3.png")
    rows = f"1,a,{patients[0]}", f"2,a,{patients[1]}", "3,a,3"
    sheet = write_sheet(tmp_path / "labels.csv", "image,label,patient", *rows)
    assert [case.split for case in read_listing(sheet).cases[:2]] == expected


def test_read_cases_numbers_with_and_without_zeros_are_one_class(tmp_path):
    sheet = write_labels(tmp_path, "path,label", "01", "1", "1.0", "02")
    assert list_labels(sheet) == ["1", "1", "1", "02"]


def test_read_cases_labels_differing_in_punctuation_are_one_class(tmp_path):
    sheet = write_labels(
        tmp_path, "path,label", "no finding", "No_finding.", "ER-", "ER", "-1", "1"
    )
    assert list_labels(sheet) == ["no finding", "no finding", "ER-", "ER", "-1", "1"]


@pytest.mark.parametrize("cell", ["NA", "n/a", "#N/A", "NaN", "#VALUE!"])
def test_read_cases_missing_value_as_label_is_refused_by_row(tmp_path, cell):
    with pytest.raises(DataError, match=f"row 3: its label '{cell}' is a missing value"):
        read_listing(write_labels(tmp_path, "path,label", "a", cell))


@pytest.mark.parametrize("cell", ["a|c", "c; a", '"a, b"', "a+b", "a b", "\"['a', 'c']\""])
def test_read_cases_multi_label_cell_is_refused_by_row(tmp_path, cell):
    with pytest.raises(DataError, match=r"row 4: its label .* holds several labels"):
        read_listing(write_labels(tmp_path, "path,label", "a", "b", cell))


def test_read_cases_separator_inside_class_name_is_accepted(tmp_path):
    sheet = write_labels(tmp_path, "path,label", '"normal, benign"', "3+4", "4+3", "none")
    assert list_labels(sheet) == ["normal, benign", "3+4", "4+3", "none"]


def test_read_cases_labels_option_maps_empty_cells_and_skips_rows(tmp_path):
    sheet = write_labels(tmp_path, "path,Edema", "1.0", "", "-1.0", "0.0")
    options = {"columns": {"label": "edema"}, "labels": {"": "0", "-1": ""}}
    assert list_labels(sheet, **options) == ["1", "0", "0"]


@pytest.mark.parametrize(
    ("header", "rows"),
    [
        ("image,a,b,c", ("1.0,0.0,0.0", "0.0,0.0,1.0", "0.0,1.0,0.0")),
        ("image,a,b,c", ("1.00E+00,0,0", "0,0.00E+00,1", "0,1,0")),
        ("image,a,b,c", ("1,,", ",,1", ",1,")),
        ("image,age,male,a,b,c", ("50,1,TRUE,FALSE,FALSE", "60,1,0,0,1", "70,0,0,1,0")),
    ],
)
def test_read_cases_one_hot_columns_give_classes(tmp_path, header, rows):
    assert list_labels(write_labels(tmp_path, header, *rows)) == ["a", "c", "b"]


def test_read_cases_two_indicators_beside_unknown_column_need_mapping(tmp_path):
    sheet = write_labels(tmp_path, "image,Befund,male,female", "a,1,0", "b,0,1")
    with pytest.raises(DataError, match="has no column 'label'"):
        read_listing(sheet)
    assert list_labels(sheet, columns={"label": "male,female"}) == ["male", "female"]


def test_read_cases_one_hot_row_without_exactly_one_is_refused(tmp_path):
    sheet = write_labels(tmp_path, "image,a,b", "1,1", "0,0", "0,-1")
    with pytest.raises(DataError, match=r"(?s)2: .*several.*3: .*empty.*4: its b is '-1'"):
        read_listing(sheet, columns={"label": "a,b"})


@pytest.mark.parametrize(
    "cell",
    [
        *("{}.png", "{}", "part/{}.PNG", "export/images/part/{}.png"),
        *("Renamed-v1/images/part/{}.png", "/home/x/Images/part/{}.png"),
    ],
)
def test_readers_partial_or_prefixed_paths_resolve(tmp_path, cell):
    root = write_files(tmp_path / "export", "images/part/x.png", "images/part/y.png")
    sheet = write_sheet(root / "labels.csv", "image,label", *(f"{cell.format(n)},a" for n in "xy"))
    expected = [f"{root}/images/part/{name}.png" for name in "xy"]
    assert [case.path for case in read_listing(root).cases] == expected
    assert [case.path for case in read_unlabelled([sheet], None)] == expected


def test_read_cases_name_in_two_directories_is_refused_unless_copies(tmp_path):
    write_files(tmp_path, "one/1.png", "two/1.png")
    write_sheet(tmp_path / "labels.csv", "image,label", "1.png,a")
    with pytest.raises(DataError, match=r"row 2: 1\.png could be any of"):
        read_listing(tmp_path)
    shutil.copy(tmp_path / "one/1.png", tmp_path / "two/1.png")
    assert list_labels(tmp_path) == ["a"]


def test_read_cases_path_in_other_directory_does_not_match(tmp_path):
    write_files(tmp_path, "train/1.png")
    with pytest.raises(DataError, match=r"test/1\.png is not in"):
        read_listing(write_sheet(tmp_path / "labels.csv", "image,label", "test/1.png,a"))


def test_read_cases_path_column_with_unknown_heading_is_found_by_content(tmp_path):
    write_files(tmp_path, "0.png", "1.png")
    sheet = write_sheet(tmp_path / "x.csv", ",Aufnahme,label", "0,1,b", "1,0,a")
    assert [(case.path[-5:], case.label) for case in read_listing(sheet).cases] == [
        ("1.png", "b"),
        ("0.png", "a"),
    ]


@pytest.fixture
def two_directories(tmp_path):
    return write_files(tmp_path, "a/1.png", "a/2.png", "b/3.png", "b/4.png")


def write_metadata(root, header, cells, name="metadata.csv"):
    write_sheet(root / name, header, *(f"{n}.png,{cell}" for n, cell in enumerate(cells, 1)))


@pytest.mark.parametrize(
    ("header", "cells", "expected"),
    [
        ("image,label", "xyxy", "xyxy"),
        ("image,label", "0011", "aabb"),
        ("image,age", "5678", "aabb"),
        ("path,label,confidence", ["b,0.9"] * 4, "aabb"),
    ],
)
def test_read_cases_sheet_beside_directories_is_chosen_and_named(
    two_directories, header, cells, expected
):
    write_metadata(two_directories, header, cells)
    listing = read_listing(two_directories)
    assert "".join(case.label for case in listing.cases) == expected
    assert "metadata.csv" in listing.notes[0]


@pytest.mark.parametrize(("header", "cells"), [("image,label", "abbb"), ("image,grade", "1212")])
def test_read_cases_sheet_contradicting_directories_needs_mapping(two_directories, header, cells):
    write_metadata(two_directories, header, cells)
    with pytest.raises(DataError, match=r"give different classes.*label=directory:1"):
        read_listing(two_directories)
    assert list_labels(two_directories, columns={"label": "directory:1"}) == list("aabb")
    assert list_labels(two_directories, columns={"label": header[6:]}) == list(cells)


def test_read_cases_two_label_sheets_are_refused(two_directories):
    write_metadata(two_directories, "image,label", "xyxy", "reader1.csv")
    write_metadata(two_directories, "image,label", "xyyx", "reader2.csv")
    with pytest.raises(DataError, match=r"Several sheets .*reader1\.csv.*reader2\.csv"):
        read_listing(two_directories)


def test_read_cases_lone_sheet_in_other_encoding_is_refused(two_directories):
    (two_directories / "x.csv").write_bytes("image,label\n1,ö\n2,x\n3,ö\n4,x".encode("cp1252"))
    with pytest.raises(DataError, match="not UTF-8"):
        read_listing(two_directories)


def test_read_cases_sheet_listing_images_and_masks_skips_masks(tmp_path):
    write_files(tmp_path, "1.png", "1_mask.png")
    sheet = write_sheet(tmp_path / "labels.csv", "path,label", "1.png,a", "1_mask.png,a")
    assert count_labels(sheet) == {"a": 1}


def test_read_unlabelled_directory_with_sheet_of_slices_matches_training(tmp_path):
    write_series(tmp_path / "series", make_volume())
    files = sorted(path.name for path in (tmp_path / "series").iterdir())
    write_sheet(tmp_path / "labels.csv", "path,label", *(f"{name},a" for name in files))
    expected = [case.series for case in read_listing(tmp_path, ignore_patient_ids=True).cases]
    assert len(expected) == len(files)
    assert [case.series for case in read_unlabelled([tmp_path], None)] == expected
