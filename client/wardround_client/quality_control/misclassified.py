"""The cases on which a model and the site's labels disagree. They never leave the site."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import scipy

from wardround_client.data.class_split import ClassSplit
from wardround_client.data.site_data import ClassFeatures, SiteData
from wardround_client.progress import ProgressReporter
from wardround_client.readers.case import SPLITS
from wardround_common.arrays import Floats
from wardround_common.models.encoder_spec import EncoderRef
from wardround_common.models.model_file import ModelFile
from wardround_common.names import normalize_name
from wardround_common.task_types import MULTI_LABEL, TASK_TYPES

MIN_MISLABEL_PROBABILITY = 0.9


@dataclass(frozen=True)
class MisclassifiedCase:
    split: ClassSplit
    position: int
    """The index in `split.cases`."""
    label: str
    predicted: str
    probability: float

    @property
    def location(self) -> str:
        case = self.split.cases[self.position]
        return f"{case.path} ({case.array}, row {case.row})" if case.array else case.path


def iter_misclassified(
    split: ClassSplit, logits: Floats, class_index: int, class_names: Sequence[str]
) -> Iterator[MisclassifiedCase]:
    for position in np.flatnonzero(logits.argmax(axis=1) != class_index):
        row = scipy.special.softmax(logits[position])
        classes = split.cases[position].classes
        label = classes[0] if len(classes) == 1 else class_names[class_index]
        yield MisclassifiedCase(
            split, int(position), label, class_names[row.argmax()], float(row.max())
        )


def find_mislabelled_cases(data: SiteData, model: ModelFile) -> list[MisclassifiedCase]:
    """List the cases that `model` confidently assigns to another class, most confident first."""
    encoder = EncoderRef(spec=model.card.encoder, weights=data.weights.add(model.weights))
    task_type, found = TASK_TYPES[model.card.task_type], list[MisclassifiedCase]()
    for label in data.catalog.list_labels():
        if not (indices := _match_label(task_type.get_label(label), model.card.classes)):
            continue
        head, names = model.head, model.card.classes
        if task_type is MULTI_LABEL:
            head, names = (
                head.select_finding(indices[0]),
                task_type.list_classes([names[indices[0]]]),
            )
            indices = _match_label(label, names)
        # This order and these splits give the cache keys of a run, so its features are reused.
        cases = sorted(data.catalog.get_cases(label), key=lambda case: case.digest)
        for name in SPLITS:
            split = data.catalog.make_split((case for case in cases if case.split == name), name)
            (features,) = data.features.get(
                encoder, [split.cached], ProgressReporter(), exact=name == "test"
            )
            logits = head.compute_logits(ClassFeatures(features, split.rows).load())
            # If several domains have this class name, the site's is the one that fits its images.
            class_index = indices[logits[:, indices].sum(axis=0).argmax()]
            found += iter_misclassified(split, logits, class_index, names)
    confident = [case for case in found if case.probability >= MIN_MISLABEL_PROBABILITY]
    return sorted(confident, key=lambda case: -case.probability)


def _match_label(label: str, class_names: Sequence[str]) -> list[int]:
    """Return the indices of the model's classes named `label` or `domain:label`."""
    suffix = f":{normalize_name(label)}"
    return [i for i, name in enumerate(class_names) if f":{normalize_name(name)}".endswith(suffix)]
