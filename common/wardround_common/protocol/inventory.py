"""References to a site's classes, and the counts that a site reports for each."""

from typing import Literal

from pydantic import Field, NonNegativeInt

from wardround_common.io.hashing import Digest
from wardround_common.names import Name
from wardround_common.records import Record


class ClassRef(Record):
    """One snapshot of one class at one site."""

    name: Name
    index: NonNegativeInt
    """The class's row in the head."""
    manifest: Digest
    """The snapshot's hash, so that changed data gives a different job id."""


Cohort = tuple[ClassRef, ...]
WithholdingReason = Literal["below-floor", "small-change", "evaluate-only", "unknown-history"]


class ClassRequest(Record):
    name: Name
    pinned: Digest | None = None
    """The manifest of the site's last committed task with this class."""
    history: tuple[Digest, ...] = Field((), max_length=10_000)
    """Every manifest of this class that the site's committed tasks used."""
    renew: bool = True
    """Whether a pending task has this class, so that new images may enter."""


class ClassInventory(Record):
    """Image and patient counts. An image without a patient id counts as one patient."""

    train: NonNegativeInt
    """Zero if the class is withheld, as is `train_patients`."""
    val: NonNegativeInt
    test: NonNegativeInt
    train_patients: NonNegativeInt
    val_patients: NonNegativeInt
    test_patients: NonNegativeInt
    manifest: Digest
    withheld: WithholdingReason | None
    held_back: bool
    """Whether new training images are deferred until they cover `floor` patients."""
    left_out_patients: NonNegativeInt = 0
    """Patients left out of any split, so that it differs enough from every earlier release."""


def describe_withholding(inventory: ClassInventory, floor: int) -> str:
    """Complete "The class is ..." with what the site's policy excludes. Empty if nothing."""
    patients = f"fewer than {floor} training patients (or images)"
    training_remark = {
        "below-floor": f"only evaluated, as it has {patients}",
        "small-change": f"only evaluated, as it has changed by {patients}",
        "evaluate-only": "only evaluated, as the site sets evaluate_only",
        "unknown-history": "only evaluated, as the site has no record of images that a committed "
        "task used. At the site, restore cohorts/ or the data as it was for that task; as a last "
        "resort, run `wardround site accept-history-loss DIR`",
        None: f"trained without its new scans, which are of {patients}" * inventory.held_back,
    }[inventory.withheld]
    count = inventory.left_out_patients
    left_out_remark = (
        f"used with {count} {'patient' if count == 1 else 'patients'} left out, so that the "
        "difference from earlier results reveals no patient"
    ) * bool(count)
    return "; it is ".join(filter(None, (training_remark, left_out_remark)))
