"""Imitations of public data sets as they are downloaded, read with the options in docs/data.md."""

import shutil

import pytest

from support.exports import count_labels, read_listing, write_files, write_sheet
from wardround_client.readers import read_unlabelled
from wardround_common.errors import DataError


def summarize_cases(path, **options):
    return [(case.label, case.patient, case.split) for case in read_listing(path, **options).cases]


@pytest.fixture
def nih(tmp_path):
    names = ["00000001_000.png", "00000001_001.png", "00000002_000.png"]
    write_files(tmp_path, *(f"images_00{n // 2 + 1}/images/{names[n]}" for n in range(3)))
    write_files(tmp_path, "test_list.txt", "train_val_list.txt", "README_CHESTXRAY.pdf")
    write_sheet(
        tmp_path / "Data_Entry_2017.csv",
        "Image Index,Finding Labels,Follow-up #,Patient ID,Patient Age,Patient Gender,"
        "View Position,OriginalImage[Width,Height],OriginalImagePixelSpacing[x,y],",
        f"{names[0]},Cardiomegaly,0,1,58,M,PA,2682,2749,0.143,0.143,",
        f"{names[1]},Cardiomegaly|Effusion,1,1,58,M,PA,2894,2729,0.143,0.143,",
        f"{names[2]},No Finding,0,2,81,M,PA,2500,2048,0.171,0.171,",
    )
    write_sheet(
        tmp_path / "BBox_List_2017.csv",
        "Image Index,Finding Label,Bbox [x,y,w,h],,,",
        f"{names[1]},Effusion,225.1,547.0,86.8,79.2,,,",
    )
    return tmp_path


def test_nih_multi_label_cell_is_refused(nih):
    with pytest.raises(DataError, match=r"Data_Entry_2017\.csv, row 3: .* several labels"):
        read_listing(nih)


def test_nih_one_finding_loads(nih):
    cases = summarize_cases(nih, columns={"label": "Finding Labels:Effusion"})
    assert cases == [("0", "1", None), ("1", "1", None), ("0", "2", None)]


def test_nih_misspelt_finding_is_refused(nih):
    with pytest.raises(DataError, match="holds the label 'Efusion'"):
        read_listing(nih, columns={"label": "Finding Labels:Efusion"})


@pytest.mark.parametrize("root_name", ["CheXpert-v1.0-small", "archive"])
def test_chexpert_one_finding_loads(tmp_path, root_name):
    root = tmp_path / root_name
    for split, cells in {"train": ("1.0", "", "-1.0"), "valid": ("0.0",)}.items():
        rows = ["Path,Sex,Age,Frontal/Lateral,AP/PA,No Finding,Cardiomegaly,Edema"]
        for number, cell in enumerate(cells, 1 if split == "train" else 64541):
            name = f"{split}/patient{number:05}/study1/view1_frontal.jpg"
            write_files(root, name)
            rows.append(f"CheXpert-v1.0-small/{name},Female,68,Frontal,AP,,{cell},1.0")
        write_sheet(root / f"{split}.csv", *rows)
    with pytest.raises(DataError, match=r"has no column 'label'.*Cardiomegaly"):
        read_listing(root)
    cases = summarize_cases(root, columns={"label": "Cardiomegaly"}, labels={"": "0", "-1": ""})
    assert cases == [
        ("1", "patient1", "train"),
        ("0", "patient2", "train"),
        ("0", "patient64541", "val"),
    ]


@pytest.mark.parametrize("sheet_name", ["HAM10000_metadata.csv", "HAM10000_metadata"])
def test_ham10000_loads(tmp_path, sheet_name):
    for part, number in [(1, 24306), (1, 24307), (2, 29306)]:
        write_files(tmp_path, f"HAM10000_images_part_{part}/ISIC_00{number}.jpg")
    shutil.copytree(tmp_path / "HAM10000_images_part_1", tmp_path / "ham10000_images_part_1")
    write_sheet(tmp_path / "hmnist_8_8_L.csv", "pixel0000,pixel0001,label", "172,182,2")
    write_sheet(
        tmp_path / sheet_name,
        "lesion_id,image_id,dx,dx_type,age,sex,localization",
        "HAM_0000118,ISIC_0024306,bkl,histo,80.0,male,scalp",
        "HAM_0000118,ISIC_0029306,bkl,histo,80.0,male,scalp",
        "HAM_0002730,ISIC_0024307,nv,histo,,unknown,ear",
    )
    expected = [("bkl", "ham_0000118", None)] * 2 + [("nv", "ham_0002730", None)]
    assert summarize_cases(tmp_path) == summarize_cases(tmp_path / sheet_name) == expected


def test_isic_2018_loads(tmp_path):
    prefix = "ISIC2018_Task3_Training"
    write_files(tmp_path / f"{prefix}_Input", "ISIC_01.jpg", "ISIC_02.jpg", "ATTRIBUTION.txt")
    write_sheet(
        tmp_path / f"{prefix}_GroundTruth" / f"{prefix}_GroundTruth.csv",
        *("image,MEL,NV,BCC", "ISIC_01,0.0,1.0,0.0", "ISIC_02,1.0,0.0,0.0"),
    )
    write_sheet(
        tmp_path / f"{prefix}_LesionGroupings.csv",
        *("image,lesion_id,diagnosis_confirm_type", "ISIC_01,HAM_1,histo", "ISIC_02,HAM_2,histo"),
    )
    assert summarize_cases(tmp_path) == [("NV", "ham_1", None), ("MEL", "ham_2", None)]


def test_isic_2019_loads(tmp_path):
    prefix = "ISIC_2019_Training"
    write_files(tmp_path / f"{prefix}_Input", "ISIC_01.jpg", "ISIC_02_downsampled.jpg")
    write_sheet(
        tmp_path / f"{prefix}_GroundTruth.csv",
        *("image,MEL,NV,UNK", "ISIC_01,0.0,1.0,0.0", "ISIC_02_downsampled,1.0,0.0,0.0"),
    )
    write_sheet(
        tmp_path / f"{prefix}_Metadata.csv",
        "image,age_approx,anatom_site_general,lesion_id,sex",
        *("ISIC_01,55,anterior torso,,female", "ISIC_02_downsampled,30,head/neck,MSK4_1,male"),
    )
    assert summarize_cases(tmp_path) == [("NV", None, None), ("MEL", "msk4_1", None)]


def test_isic_2020_loads(tmp_path):
    write_files(tmp_path, "train/ISIC_01.jpg", "train/ISIC_02.jpg")
    write_sheet(
        tmp_path / "ISIC_2020_Training_GroundTruth.csv",
        "image_name,patient_id,sex,diagnosis,benign_malignant,target",
        *("ISIC_01,IP_1,male,unknown,benign,0", "ISIC_02,IP_2,male,melanoma,malignant,1"),
    )
    cases = summarize_cases(tmp_path, columns={"label": "benign_malignant"})
    assert cases == [("benign", "ip_1", None), ("malignant", "ip_2", None)]


def test_eyepacs_loads(tmp_path):
    write_files(tmp_path / "train", "10_left.jpeg", "10_right.jpeg", "13_left.jpeg")
    write_files(tmp_path, "test/1_left.jpeg", "train.zip.001")
    write_sheet(tmp_path / "sampleSubmission.csv", "image,level", "1_left,0")
    write_sheet(tmp_path / "trainLabels.csv", "image,level", "10_left,0", "10_right,2", "13_left,0")
    assert summarize_cases(tmp_path) == [("0", "10", None), ("2", "10", None), ("0", "13", None)]


def test_mura_loads(tmp_path):
    root = tmp_path / "MURA-v1.1"
    studies = {
        "train": ["XR_ELBOW/patient00011/study1_negative", "XR_HAND/patient00011/study1_positive"],
        "valid": ["XR_HAND/patient11185/study1_negative"],
    }
    for split, names in studies.items():
        images = [f"{split}/{name}/image{n}.png" for name in names for n in (1, 2)]
        write_files(root, *images, f"{split}/{names[0]}/._image1.png")
        write_sheet(root / f"{split}_image_paths.csv", *(f"MURA-v1.1/{name}" for name in images))
        rows = (f"MURA-v1.1/{split}/{name}/,{int('positive' in name)}" for name in names)
        write_sheet(root / f"{split}_labeled_studies.csv", *rows)
    expected = [("0", "patient11", "train"), ("1", "patient11", "train")]
    assert summarize_cases(root)[::2] == [*expected, ("0", "patient11185", "val")]
    assert len(read_unlabelled([root / "train_image_paths.csv"], None)) == 4


def test_busi_loads(tmp_path):
    for label in ("benign", "malignant", "normal"):
        endings = ("", "_mask", "_mask_1")
        write_files(tmp_path / label, *(f"{label} (1){ending}.png" for ending in endings))
    assert count_labels(tmp_path) == {"benign": 1, "malignant": 1, "normal": 1}


def test_bids_loads(tmp_path):
    for subject in ("sub-01", "sub-02"):
        names = (f"{subject}_T1w.nii.gz", f"{subject}_T1w.json", f"{subject}_T2w.nii.gz")
        write_files(tmp_path / subject / "anat", *names)
        write_files(tmp_path / "derivatives" / subject / "anat", *names)
    write_files(tmp_path, "dataset_description.json", "README", "CHANGES", "sub-01/dwi/dwi.bval")
    rows = "participant_id\tage\tgroup", "sub-01\tn/a\tcontrol", "sub-02\t30\tpatient"
    write_sheet(tmp_path / "participants.tsv", *rows)
    cases = summarize_cases(tmp_path, series="T1w", columns={"label": "group"})
    assert cases == [("control", "sub-01", None), ("patient", "sub-02", None)]
    assert len(read_unlabelled([tmp_path], "T1w")) == 2
