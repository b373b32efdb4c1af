"""Orientation, slice order and spacing of volumes in every container."""

import nibabel
import numpy as np
import pytest
import SimpleITK as sitk
from pydicom import uid

from support.samples import render_case
from support.scans import (
    AXIAL,
    CORONAL,
    SAGITTAL,
    decode_scan,
    make_item,
    make_itk_image,
    make_plane_groups,
    make_volume,
    write_dicom,
    write_enhanced,
    write_nifti,
    write_series,
    write_volume,
)
from wardround_client.readers.decoding import ImageDecodeError
from wardround_common.errors import WardroundError

LPS_TO_RAS = np.diag([-1.0, -1, 1, 1])


def write_every_container(directory, values, steps_mm, rng):
    """Yield paths. Row `i` of `steps_mm` is the LPS step along axis `i` of `values`."""
    values, spacing = np.ascontiguousarray(values), np.linalg.norm(steps_mm, axis=1)
    directions = steps_mm / spacing[:, None]
    image = make_itk_image(values, spacing[::-1].tolist())
    image.SetDirection(directions[::-1].T.ravel().tolist())
    for suffix in (".mha", ".mhd", ".nrrd", ".nhdr", ".nii.gz"):
        sitk.WriteImage(image, directory / f"itk{suffix}")
        yield directory / f"itk{suffix}"
    affine = LPS_TO_RAS @ nibabel.affines.from_matvec(steps_mm.T)
    yield write_nifti(directory / "nibabel.nii", values, affine, nibabel.Nifti2Image)
    orientation = directions[[2, 1]].round(8).ravel().tolist()
    positions = (np.arange(len(values))[:, None] * steps_mm[0]).round(6).tolist()
    pixel_spacing = spacing[1:].round(6).tolist()
    write_series(
        directory / "series",
        values,
        ImageOrientationPatient=orientation,
        PixelSpacing=pixel_spacing,
        per_slice=lambda index: {"ImagePositionPatient": positions[index]},
    )
    yield directory / "series"
    order = rng.permutation(len(values))
    yield write_enhanced(
        directory / "enhanced.dcm",
        values[order],
        lambda index: make_plane_groups(positions[order[index]], orientation),
        pixel_spacing,
    )


def test_render_any_container_order_and_orientation_gives_one_tensor(tmp_path):
    rng = np.random.default_rng(17)
    values = rng.integers(0, 2000, (3, 5, 4), dtype=np.int16)
    tilt = np.linalg.qr(np.eye(3) + rng.uniform(-0.1, 0.1, (3, 3)))[0]
    tilt *= np.sign(np.diag(tilt))
    steps_mm = np.array([[0, 0, 3.3], [0, 0.5625, 0], [0.7, 0, 0]]) @ tilt
    expected = render_case(write_volume(tmp_path / "expected.mha", values, (0.7, 0.5625, 3.3)), 8)
    axis_orders = [(0, 1, 2), (0, 2, 1), (1, 0, 2), (1, 2, 0), (2, 0, 1), (2, 1, 0)]
    for index, (order, flips) in enumerate(
        (o, f) for o in axis_orders for f in np.ndindex(2, 2, 2)
    ):
        stored = np.flip(values.transpose(order), np.flatnonzero(flips))
        stored_steps_mm = steps_mm[list(order)] * (1 - 2 * np.array(flips))[:, None]
        (directory := tmp_path / str(index)).mkdir()
        for path in write_every_container(directory, stored, stored_steps_mm, rng):
            assert np.array_equal(render_case(path, 8), expected), (order, flips, path.name)


@pytest.mark.parametrize("orientation", [AXIAL, CORONAL, SAGITTAL])
@pytest.mark.parametrize(("slice_count", "gap_mm"), [(1, 4), (4, 1), (16, 4)])
def test_decode_any_plane_keeps_acquired_slices(tmp_path, orientation, slice_count, gap_mm):
    values = make_volume(shape=(slice_count, 10, 9))
    normal = np.abs(np.cross(orientation[:3], orientation[3:]))
    steps_mm = np.array([gap_mm * normal, orientation[3:], orientation[:3]], float)
    for path in write_every_container(tmp_path, values, steps_mm, np.random.default_rng(0)):
        assert np.array_equal(decode_scan(path).values, values.squeeze()), path.name


@pytest.mark.parametrize("shape", [(20, 24), (20, 24, 1), (20, 24, 1, 1)])
def test_decode_one_slice_nifti_is_oriented(tmp_path, shape):
    plane = make_volume()[0]
    path = write_nifti(tmp_path / "x.nii", plane[::-1, ::-1].T.reshape(shape), np.eye(4))
    assert np.array_equal(decode_scan(path).values, plane)


@pytest.mark.parametrize("shear", [0.0005, 0.3])
def test_decode_nifti_sheared_between_slices_keeps_slices(tmp_path, shear):
    affine = LPS_TO_RAS.copy()
    affine[1, 2] = shear
    path = write_nifti(tmp_path / "x.nii", make_volume().T, affine)
    assert np.array_equal(decode_scan(path).values, make_volume())


def test_decode_nifti_sheared_within_slices_raises(tmp_path):
    affine = np.eye(4)
    affine[0, 1] = 0.3
    with pytest.raises(ImageDecodeError, match=r"sform.*not orthonormal"):
        decode_scan(write_nifti(tmp_path / "x.nii", make_volume().T, affine))


def test_decode_nifti_applies_scaling_and_units(tmp_path):
    image = nibabel.Nifti1Image(make_volume().T, LPS_TO_RAS * [4, 4, 50, 1])
    image.header.set_slope_inter(0.5, -1024)
    image.header.set_xyzt_units("micron")
    image.to_filename(tmp_path / "x.nii")
    scan = decode_scan(tmp_path / "x.nii")
    assert np.array_equal(scan.values, make_volume() * 0.5 - 1024)
    assert scan.spacing_mm == (0.004, 0.004, 0.05)


def test_decode_nifti_time_series_of_one_slice_is_cine_loop(tmp_path):
    scan = decode_scan(write_nifti(tmp_path / "x.nii", make_volume().T[:, :, None], LPS_TO_RAS))
    assert scan.is_frame_sequence
    assert np.array_equal(scan.values, make_volume())


@pytest.mark.parametrize("spacing", [(0.5, 0.5, 3.0), (1.0, 2.0, 2.0)])
def test_render_any_spacing_gives_one_physical_size(tmp_path, spacing):
    centres = [(np.arange(int(60 / step)) + 0.5) * step - 30 for step in spacing[::-1]]
    cube = np.all(np.abs(np.meshgrid(*centres, indexing="ij")) < 12, axis=0)
    path = write_volume(tmp_path / "x.mha", (255 * cube).astype(np.uint8), spacing)
    slabs = render_case(path, 48, field_mm=(96, 96, 72)) / 255
    assert slabs.sum() * 2**3 == pytest.approx(24**3, rel=0.03)
    assert slabs[6, 24, :, 0].sum() == pytest.approx(12, abs=0.2)


@pytest.mark.parametrize("evidence", ["SliceThickness", "InstanceNumber"])
def test_decode_variable_slice_spacing_interpolates_by_position(tmp_path, evidence):
    depths = [0, 2, 4, 6, 11, 16, 21, 26]

    def make_tags(index):
        value = {"SliceThickness": 2 if index < 4 else 5, "InstanceNumber": index}[evidence]
        position = [0, 0, depths[index]]
        return {"ImagePositionPatient": position, "InstanceNumber": None, evidence: value}

    write_series(tmp_path, np.tile(np.int16(depths)[:, None, None], (1, 8, 8)), per_slice=make_tags)
    scan = decode_scan(tmp_path)
    assert scan.spacing_mm[2] == 2
    assert scan.values[:, 0, 0].tolist() == pytest.approx(range(0, 27, 2))


@pytest.mark.parametrize("is_renumbered", [False, True])
def test_list_series_with_missing_slice_raises(tmp_path, is_renumbered):
    def make_tags(index):
        return {"InstanceNumber": index - (is_renumbered and index > 3), "SliceThickness": 3}

    write_series(tmp_path, make_volume(), per_slice=make_tags)[3].unlink()
    with pytest.raises(WardroundError, match="missing slices"):
        decode_scan(tmp_path)


@pytest.mark.parametrize(
    ("depths", "orientations", "message"),
    [
        ([0, 3, 6, 15], [AXIAL] * 4, "missing slices"),
        ([0, 3, 3, 6], [AXIAL] * 4, "one position"),
        ([0, 3, 6, 9], [AXIAL, CORONAL, SAGITTAL, AXIAL], "several planes"),
    ],
)
def test_decode_invalid_enhanced_stack_raises(tmp_path, depths, orientations, message):
    path = write_enhanced(
        tmp_path / "x.dcm",
        make_volume()[:4],
        lambda index: make_plane_groups([0, 0, depths[index]], orientations[index]),
    )
    with pytest.raises(ImageDecodeError, match=message):
        decode_scan(path)


@pytest.mark.parametrize(
    "tags", [{"Modality": "MR"}, {"Modality": "MG", "ConcatenationUID": "1.2"}]
)
def test_decode_frames_split_across_files_form_one_volume(tmp_path, tags):
    tags = {"StudyInstanceUID": "1.3", "SeriesInstanceUID": "1.4", **tags}
    for name, start in (("a", 4), ("b", 0)):
        write_enhanced(
            tmp_path / name,
            make_volume()[start : start + 4],
            lambda index, start=start: make_plane_groups([0, 0, 3 * (start + index)]),
            **tags,
        )
    assert np.array_equal(decode_scan(tmp_path).values, make_volume())


def test_decode_one_position_at_several_times_is_cine_loop(tmp_path):
    tags = {"ImagePositionPatient": [0, 0, 0]}
    write_series(tmp_path, make_volume(), per_slice=lambda i: {"TriggerTime": 40 * i}, **tags)
    scan = decode_scan(tmp_path)
    assert scan.is_frame_sequence
    assert np.array_equal(scan.values, make_volume())


@pytest.mark.parametrize("plane_groups", [{}, make_plane_groups([0, 0, 0])])
def test_decode_enhanced_temporal_frames_are_cine_loop(tmp_path, plane_groups):
    def make_groups(index):
        return {"FrameContentSequence": {"TemporalPositionIndex": index + 1}, **plane_groups}

    scan = decode_scan(write_enhanced(tmp_path / "x.dcm", make_volume(), make_groups))
    assert scan.is_frame_sequence
    assert np.array_equal(scan.values, make_volume())


@pytest.mark.parametrize("has_positions", [False, True])
def test_decode_oct_without_orientation_is_volume(tmp_path, has_positions):
    def make_groups(index):
        groups = {"PlanePositionSequence": {"ImagePositionPatient": [0, 3 * index, 0]}}
        return groups if has_positions else {}

    tags = {"SOPClassUID": uid.OphthalmicTomographyImageStorage, "Modality": "OPT"}
    path = write_enhanced(tmp_path / "x.dcm", make_volume(), make_groups, (0.00387, 0.0117), **tags)
    scan = decode_scan(path)
    assert np.array_equal(scan.values, make_volume())
    assert scan.spacing_mm == (0.0117, 0.00387, 3)


def test_decode_spect_with_negative_spacing_reverses_slices(tmp_path):
    tags = {
        "Modality": "NM",
        "SliceVector": list(range(1, 9)),
        "SpacingBetweenSlices": -3,
        "DetectorInformationSequence": [make_item(ImageOrientationPatient=AXIAL)],
    }
    scan = decode_scan(write_dicom(tmp_path / "x.dcm", make_volume(), **tags))
    assert np.array_equal(scan.values, make_volume()[::-1])


@pytest.mark.parametrize("name", ["x.nii", "x.nii.gz", "x.nrrd", "zip.nrrd", "x.mha", "zip.mha"])
def test_decode_truncated_volume_raises(tmp_path, name):
    path = tmp_path / name
    sitk.WriteImage(make_itk_image(make_volume()), path, useCompression="zip" in name)
    path.write_bytes(path.read_bytes()[:-500])
    with pytest.raises(ImageDecodeError, match=f"{name}: .*(truncated|cannot read)"):
        decode_scan(path)


def test_decode_oversized_volume_raises_before_allocating(tmp_path):
    path = write_volume(tmp_path / "x.mha", make_volume())
    path.write_bytes(path.read_bytes().replace(b"20 24 8", b"9000 9000 9000"))
    with pytest.raises(ImageDecodeError, match="voxels, over the limit"):
        decode_scan(path)


@pytest.mark.parametrize("suffix", [".nii", ".mha"])
def test_decode_time_series_of_volumes_raises(tmp_path, suffix):
    sitk.WriteImage(sitk.JoinSeries([make_itk_image(make_volume())] * 2), tmp_path / f"x{suffix}")
    with pytest.raises(ImageDecodeError, match="several volumes"):
        decode_scan(tmp_path / f"x{suffix}")
