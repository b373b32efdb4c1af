"""The records of ledger format 2. They import no wire type, so the protocol can change freely.

Field names are stored data. A field that format 1 lacks has a default, which is what format 1
implies. Any other change needs a new ledger format, with a migration.
"""

from typing import Literal

from pydantic import Field, JsonValue

from wardround_common.io.hashing import Digest
from wardround_common.models.encoder_spec import EncoderRef
from wardround_common.models.head import Head
from wardround_common.models.out_of_distribution import Reference
from wardround_common.plan_options import HeadKind
from wardround_common.preprocessing import Preprocessing
from wardround_common.records import Array, Record
from wardround_common.task import Task
from wardround_common.task_types import OptionalTaskType
from wardround_server.storage.evidence import StoredEvidence
from wardround_server.storage.local_baseline import BaselineComparison


class Settings(Record):
    """The plan's options, resolved. They are fixed once a task is committed."""

    method: str
    settings: dict[str, JsonValue]
    backbone: str
    pretrained: bool
    weights: Digest | None
    """The digest of the local weights file, if the plan names one."""
    image_size: int
    preprocessing: Preprocessing
    epochs: int | None
    """None if each task's size decides."""
    seed: int
    head: HeadKind
    refresh: bool
    gate: bool
    epsilon: float | None = None
    """The only setting that may change, though not from or to None."""
    task_type: OptionalTaskType = "single-label"
    rounds: int | None = None
    """The number of rounds of `fedavg`."""
    max_epochs: int | None = None
    """If set, a task with enough validation patients stops early, within this many epochs."""
    augmentation_strength: float = 1
    """Of the tasks that may stop early."""
    time_budget_minutes: float | None = None
    """None if the plan sets none, and no setting was fitted to the default."""


class TaskKey(Record):
    """Identifies a task of the plan, whatever happens to the other sites' tasks."""

    site: str
    index: int
    """Among the plan's tasks at this site."""


class Rejection(Record):
    """A contribution that failed its check."""

    key: TaskKey
    task_number: int
    """The number that the task would have had."""
    classes: tuple[str, ...]
    manifests: tuple[Digest, ...]
    reason: str

    @property
    def site(self) -> str:
        return self.key.site


class Throughput(Record):
    device: str
    images_per_second: float
    """In training, scaled to 224 px and rounded down to a power of 2."""


class Setup(Record):
    settings: Settings
    tasks: tuple[Task, ...]
    start: EncoderRef
    synthetic: bool
    skipped: tuple[Rejection, ...] = ()
    """The rejected contributions that were left out. They are not in `tasks`."""
    accepted: tuple[Rejection, ...] = ()
    """The rejected contributions that the operator accepted."""
    postponed: tuple[TaskKey, ...] = ()
    """The tasks that later ones overtook, because the model had none of their classes."""
    retired_sites: tuple[str, ...] = ()
    """The retired sites that have a committed task."""
    throughput: dict[str, Throughput] = Field(default_factory=dict)
    """By site, as measured when the run was sized."""


class ClassManifest(Record):
    """The images of one class at one site."""

    name: str
    index: int
    """The class's row in the head."""
    manifest: Digest


class ClassMeans(Record):
    counts: Array
    """(classes,) training images."""
    means: Array | None
    """(classes, width), if the head or the method needs them. Quantised, except in format 1."""
    mean_errors: Array | None = None
    """(classes,) mean squared quantisation errors, in units of the reference's scale."""


class GateDecision(Record):
    kept: Literal["student", "teacher"]
    reason: str
    student_score: float | None = None
    """Pooled validation balanced accuracy."""
    teacher_score: float | None = None


class ValidationScores(Record):
    """Of the kept model, on the pooled validation images."""

    score: float
    log_loss: float


class GroupCounts(Record):
    classes: tuple[int, ...]
    correct: int | None
    """None if the group has too few patients."""


class SiteCounts(Record):
    """A site's results on its test images."""

    classes: tuple[int, ...]
    """The class indices that the site was scored on."""
    confusion: Array
    """(those classes, all classes). A suppressed row is zero."""
    images: tuple[int, ...] | None = None
    """The number of test images of each class. None in format 1, which suppresses nothing."""
    suppressed: tuple[int, ...] = ()
    """The class indices whose rows would reveal too few patients' results."""
    groups: tuple[GroupCounts, ...] | None = None
    """Totals that include the suppressed rows. None in format 1."""

    def count_images(self) -> dict[int, int]:
        counts = self.confusion.sum(axis=1).tolist() if self.images is None else self.images
        return dict(zip(self.classes, counts, strict=True))

    def list_groups(self) -> tuple[GroupCounts, ...]:
        if self.groups is not None:
            return self.groups
        rows = zip(self.classes, self.confusion, strict=True)
        return tuple(GroupCounts(classes=(index,), correct=row[index]) for index, row in rows)


class PrivacyState(Record):
    """The state of a run with differential privacy."""

    spent_epsilon: dict[str, float]
    """By site, over all its tasks and runs."""
    scaler: Digest
    """Names a FeatureScaler in the ledger's weight store."""
    moments: Digest
    """Names the sum of the NoisyMoments of all tasks so far, in the same store."""


class FindingThreshold(Record):
    log_odds: float
    """Of the threshold. The finding's log-odds are these plus its present class's logit."""
    prevalence: float | None = None
    """On the validation images that calibrated it. None if they had too few patients; the
    threshold is then the training prevalence."""
    target_sensitivity: float | None = None


class FindingCounts(Record):
    """A finding's results as a model of two classes. See the same fields of TaskEntry."""

    test: dict[str, SiteCounts]
    ahead: dict[str, SiteCounts]
    confusion: Array
    histograms: Array
    confidence: Array
    external_sites: tuple[str, ...] | None
    evidence: StoredEvidence | None
    rescored: dict[int, dict[str, SiteCounts]]


class TaskEntry(Record):
    number: int
    task: Task
    cohort: tuple[ClassManifest, ...]
    classes: tuple[str, ...]
    """All the classes of the model after this task."""
    version: str
    """The wardround version that trained it."""
    code: Digest
    device: str
    seconds: float
    epochs: int
    losses: tuple[dict[str, float], ...]
    gate: GateDecision
    encoder: EncoderRef
    head: Head
    shrinkage: float | None
    temperature: float
    knowledge: ClassMeans
    reference: Reference | None
    test: dict[str, SiteCounts]
    ahead: dict[str, SiteCounts]
    """Results on the model's classes at the sites that have had no task yet."""
    histograms: Array
    """Summed over the sites in `test`, as are the next two, except `external_sites`."""
    confidence: Array
    confusion: Array | None = None
    """Includes rows that are suppressed at single sites. None in format 1."""
    membership_auc: float | None = None
    site_cohorts: dict[str, tuple[ClassManifest, ...]] = Field(default_factory=dict)
    """The images that each site used during this task."""
    sites_without_patient_ids: tuple[str, ...] = ()
    external_sites: tuple[str, ...] | None = None
    """The sites that only evaluate. None in format 1, where the plan's tasks tell."""
    evidence: StoredEvidence | None = None
    """None in format 1, under differential privacy, and if the task is not scored."""
    rescored: dict[int, dict[str, SiteCounts]] = Field(default_factory=dict)
    """By task number: that task's model on this task's test images, where those have changed."""
    local_baseline: dict[str, BaselineComparison] = Field(default_factory=dict)
    """By site. Only the last task of a plan has it."""
    privacy: PrivacyState | None = None
    validation: ValidationScores | None = None
    """None if this task did not validate the model on every class."""
    thresholds: dict[str, FindingThreshold] = Field(default_factory=dict)
    """Of a multi-label model, by finding. An absent class's row of `head` is zero."""
    findings: dict[str, FindingCounts] = Field(default_factory=dict)
    """A multi-label model's test results, in place of `test` and the fields that go with it."""

    @property
    def scored_sites(self) -> list[str]:
        by_site = [self.test, *(counts.test for counts in self.findings.values())]
        return list(dict.fromkeys(site for counts in by_site for site in counts))

    @property
    def spent_epsilon(self) -> float | None:
        """The largest among the sites."""
        return max(self.privacy.spent_epsilon.values()) if self.privacy else None

    def list_stored_digests(self) -> list[str]:
        """Return the files of the ledger's weight store that this entry needs."""
        private = [self.privacy.scaler, self.privacy.moments] if self.privacy else []
        return [self.encoder.weights, *private]

    @property
    def uncalibrated_head(self) -> Head:
        """The head as it was solved or trained."""
        return self.head.apply_temperature(1 / self.temperature)
