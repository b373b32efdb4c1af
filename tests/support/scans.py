"""Generated medical images, in the formats that scanners and archives write."""

import nibabel
import numpy as np
import pydicom
import SimpleITK as sitk
from pydicom import uid

from wardround_client.readers import read_unlabelled
from wardround_client.readers.decoding import CaseDecoder

SPACING = (1.25, 1.25, 3.0)
AXIAL = [1, 0, 0, 0, 1, 0]
CORONAL = [1, 0, 0, 0, 0, -1]
SAGITTAL = [0, 1, 0, 0, 0, -1]


def make_volume(seed=0, lesion=False, shape=(8, 24, 20)):
    """Return int16 values that increase along every axis, so that any flip is detectable."""
    z, y, x = np.indices(shape)
    values = 200 + 9 * x + 4 * y + 15 * z + np.random.default_rng(seed).normal(0, 20, shape)
    centre = np.array(shape)[:, None, None, None] / 2
    inside = (((np.indices(shape) - centre) / centre) ** 2).sum(axis=0) < 0.3
    return (values + 500 * lesion * inside).astype(np.int16)


def decode_scan(path, series=None):
    """Return the scan of the only case at `path`."""
    (case,) = read_unlabelled([path], series)
    return CaseDecoder().open(case)


def make_itk_image(values, spacing=SPACING):
    image = sitk.GetImageFromArray(values)
    image.SetSpacing(spacing)
    return image


def write_volume(path, values, spacing=SPACING):
    path.parent.mkdir(parents=True, exist_ok=True)
    sitk.WriteImage(make_itk_image(values, spacing), path)
    return path


def write_nifti(path, values, affine, image_class=nibabel.Nifti1Image):
    """Write `values`, indexed (i, j, k), with an RAS `affine` as the sform."""
    image_class(values, affine).to_filename(path)
    return path


def make_item(**tags):
    item = pydicom.Dataset()
    item.update(tags)
    return item


def write_dicom(path, pixels, *, compress=False, **tags):
    dataset = pydicom.Dataset()
    interpretation = tags.get("PhotometricInterpretation", "MONOCHROME2")
    dataset.set_pixel_data(pixels, interpretation, 8 * pixels.itemsize)
    dataset.SOPClassUID = uid.SecondaryCaptureImageStorage
    dataset.StudyInstanceUID, dataset.SeriesInstanceUID = uid.generate_uid(), uid.generate_uid()
    dataset.update(tags)
    if compress:
        dataset.compress(uid.RLELossless)
    path.parent.mkdir(parents=True, exist_ok=True)
    dataset.save_as(path, enforce_file_format=True)
    return path


def write_series(
    directory, values, description="t2_tse_tra", patient="p1", per_slice=lambda _: {}, **tags
):
    """Write one file per slice, with no suffix and with shuffled names and instance numbers.

    `per_slice(index)` returns the tags that override the others for one slice.
    """
    tags = {
        "SOPClassUID": uid.MRImageStorage,
        "Modality": "MR",
        "PatientID": patient,
        "StudyInstanceUID": uid.generate_uid(entropy_srcs=[patient]),
        "SeriesInstanceUID": uid.generate_uid(),
        "SeriesDescription": description,
        "ImageOrientationPatient": AXIAL,
        "PixelSpacing": list(SPACING[:2]),
        **tags,
    }
    normal = np.cross(tags["ImageOrientationPatient"][:3], tags["ImageOrientationPatient"][3:])
    numbers = np.random.default_rng(len(values)).permutation(len(values)).tolist()
    return [
        write_dicom(
            directory / f"{description[-3:]}{number}",
            plane,
            **{
                "InstanceNumber": number,
                "ImagePositionPatient": (index * SPACING[2] * normal).tolist(),
                **tags,
                **per_slice(index),
            },
        )
        for index, (number, plane) in enumerate(zip(numbers, values, strict=True))
    ]


def write_enhanced(path, frames, per_frame, pixel_spacing=SPACING[:2], **tags):
    """Write an Enhanced MR file. `per_frame(index)` maps functional groups to their tags."""
    measures = make_item(PixelSpacing=list(pixel_spacing), SliceThickness=SPACING[2])
    tags = {
        "SOPClassUID": uid.EnhancedMRImageStorage,
        "Modality": "MR",
        "SharedFunctionalGroupsSequence": [make_item(PixelMeasuresSequence=[measures])],
        "PerFrameFunctionalGroupsSequence": [
            make_item(**{name: [make_item(**group)] for name, group in per_frame(index).items()})
            for index in range(len(frames))
        ],
        **tags,
    }
    return write_dicom(path, np.ascontiguousarray(frames), **tags)


def make_plane_groups(position, orientation=AXIAL):
    return {
        "PlanePositionSequence": {"ImagePositionPatient": list(position)},
        "PlaneOrientationSequence": {"ImageOrientationPatient": list(orientation)},
    }
