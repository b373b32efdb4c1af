"""Metrics and their intervals for one pool of sites: those that train, or the external ones."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from wardround_common import metrics
from wardround_common.arrays import Floats, Integers
from wardround_common.evidence.intervals import Interval, Proportion, compute_normal_interval
from wardround_common.evidence.predictions import Counts
from wardround_server.reporting.results import ClassScores, SiteScores
from wardround_server.storage.evidence import ClassSizes, Measurements, Threshold
from wardround_server.storage.schema import SiteCounts

Values = dict[str, float | None]


def compute_accuracy(
    site_counts: Iterable[SiteCounts], class_indices: Collection[int] | None = None
) -> float | None:
    """Compute accuracy from the groups' totals, which include their suppressed classes."""
    totals = [count_correct(counts, class_indices) for counts in site_counts]
    return metrics.compute_ratio(sum(t[0] for t in totals), sum(t[1] for t in totals))


def count_correct(counts: SiteCounts, class_indices: Collection[int] | None) -> tuple[int, int]:
    """Return the correct images and all images of the measured groups within `class_indices`."""
    images, correct_count, image_count = counts.count_images(), 0, 0
    for group in counts.list_groups():
        is_within = class_indices is None or all(i in class_indices for i in group.classes)
        if group.correct is not None and is_within:
            correct_count += group.correct
            image_count += sum(images[index] for index in group.classes)
    return correct_count, image_count


def count_images(site_counts: Iterable[SiteCounts]) -> Counter[int]:
    totals: Counter[int] = Counter()
    for counts in site_counts:
        totals.update(counts.count_images())
    return totals


def sum_confusion(class_count: int, site_counts: Iterable[SiteCounts]) -> Integers:
    confusion = np.zeros((class_count, class_count), np.int64)
    for counts in site_counts:
        confusion[list(counts.classes)] += counts.confusion
    return confusion


@dataclass(frozen=True)
class Estimator:
    """Computes metrics from `counts`, and their intervals if `variances` were measured."""

    counts: Counts
    averaged_classes: Sequence[int]
    """The classes in the means over classes."""
    variances: Mapping[str, Floats] = field(default_factory=dict)
    patient_shares: Floats | float = 1
    """For each class, patients per image."""
    grades: Sequence[int] | None = None
    _class_values: dict[int, Values] = field(default_factory=dict, init=False)

    @cached_property
    def patient_counts(self) -> Floats:
        counts: Floats = self.counts.confusion.sum(axis=1) * self.patient_shares
        return counts

    def estimate_interval(
        self, name: str, index: int, value: float | None, patient_count: float
    ) -> Interval | None:
        if value is None or name not in self.variances:
            return None
        variance = self.variances[name][index]
        return Proportion.from_variance(value, variance, patient_count).compute_interval()

    def compute_class_values(self, index: int) -> Values:
        if index not in self._class_values:
            histogram = self.counts.histograms[index]
            auroc = metrics.compute_auroc(histogram) if histogram.size else None
            scores = metrics.compute_class_scores(self.counts.confusion, index)
            self._class_values[index] = scores | {"auroc": auroc}
        return self._class_values[index]

    def compute_class_intervals(self, index: int, values: Values) -> dict[str, Interval]:
        if not self.variances:
            return {}
        positives = self.patient_counts[index]
        negatives = self.patient_counts.sum() - positives
        flagged = (self.counts.confusion[:, index] * self.patient_shares).sum()
        sizes = {"specificity": negatives, "precision": flagged, "auroc": min(positives, negatives)}
        return drop_missing(
            {
                name: self.estimate_interval(
                    "class_auroc" if name == "auroc" else name,
                    index,
                    value,
                    sizes.get(name, positives),
                )
                for name, value in values.items()
            }
        )

    def compute_overall_values(self) -> Values:
        confusion = self.counts.confusion
        per_class = [self.compute_class_values(index) for index in self.averaged_classes]
        return {
            "accuracy": metrics.compute_ratio(confusion.trace(), confusion.sum()),
            "balanced_accuracy": metrics.compute_mean(item["sensitivity"] for item in per_class),
            "auroc": metrics.compute_mean(item["auroc"] for item in per_class),
            "calibration_error": metrics.compute_calibration_error(self.counts.confidence),
            "quadratic_weighted_kappa": (
                metrics.compute_quadratic_kappa(confusion, self.grades) if self.grades else None
            ),
        }

    def compute_overall_intervals(self, values: Values) -> dict[str, Interval]:
        if not self.variances:
            return {}
        total, sizes = self.patient_counts.sum(), self.patient_counts[self.patient_counts > 0]
        # The size of a sample whose mean is as precise as an unweighted mean over classes.
        balanced_size = metrics.compute_ratio(len(sizes) ** 2, (1 / sizes).sum()) or 1
        intervals = {
            name: self.estimate_interval(name, 0, values.get(name), size)
            for name, size in (
                ("accuracy", total),
                ("balanced_accuracy", balanced_size),
                ("auroc", balanced_size),
            )
        }
        kappa, error = values.get("quadratic_weighted_kappa"), values.get("calibration_error")
        if kappa is not None and "kappa" in self.variances:
            scaled = Proportion.from_variance(
                (kappa + 1) / 2, self.variances["kappa"][0] / 4, total
            )
            low, high = scaled.compute_interval()
            intervals["quadratic_weighted_kappa"] = 2 * low - 1, 2 * high - 1
        if error is not None and "calibration_error" in self.variances:
            variance = self.variances["calibration_error"][0]
            low, high = compute_normal_interval(error, variance, 0, 1)
            intervals["calibration_error"] = max(0, low - self._estimate_calibration_bias()), high
        return drop_missing(intervals)

    def _estimate_calibration_bias(self) -> float:
        """Return the error that sampling noise alone gives a calibrated model, on average."""
        images, _, confidence_sums = metrics.group_confidence(self.counts.confidence)
        variances = confidence_sums * (1 - confidence_sums / np.maximum(images, 1))
        scale = (images.sum() * self.patient_counts.sum()) ** 0.5
        return float(np.sqrt(2 / np.pi * variances).sum() / scale)


@dataclass(frozen=True)
class Pool:
    """One model's results at a set of sites."""

    classes: Sequence[str]
    sites: Mapping[str, SiteCounts]
    counts: Counts
    class_indices: Sequence[int]
    """The classes that are listed."""
    averaged_classes: Sequence[int]
    sizes: Mapping[str, Mapping[int, ClassSizes]] = field(default_factory=dict)
    grades: Sequence[int] | None = None
    thresholds: Sequence[Threshold] = ()
    subgroups: Mapping[str, Sequence[str]] = field(default_factory=dict)
    measurements: Measurements | None = None

    @cached_property
    def estimator(self) -> Estimator:
        variances = {}
        if self.measurements:
            # Sites are strata, and their accuracies include the cells that the pool lacks.
            weights = {site: count_correct(c, None)[1] for site, c in self.sites.items()}
            accuracy = sum(
                self.measurements.site_variances[site]["accuracy"] * weight**2
                for site, weight in weights.items()
            ) / np.square([float(max(1, sum(weights.values())))])
            variances = self.measurements.variances | {"accuracy": accuracy}
        shares = self._compute_patient_shares(self.sites)
        return Estimator(self.counts, self.averaged_classes, variances, shares, self.grades)

    def build_site_estimator(self, site: str) -> Estimator:
        class_count = len(self.classes)
        counts = Counts(
            confusion=sum_confusion(class_count, [self.sites[site]]),
            # A site discloses no histograms of its own.
            histograms=np.zeros((class_count, 2, 0), np.int64),
            confidence=np.zeros_like(self.counts.confidence),
        )
        variances = self.measurements.site_variances[site] if self.measurements else {}
        shares = self._compute_patient_shares([site])
        return Estimator(counts, self.sites[site].classes, variances, shares)

    def score_pool(self) -> SiteScores:
        return self._score(self.estimator, self.sites.values(), self.class_indices)

    def score_sites(self) -> dict[str, SiteScores]:
        return {
            site: self._score(self.build_site_estimator(site), [counts], counts.classes)
            for site, counts in self.sites.items()
        }

    def compute_class_aurocs(self) -> Values:
        histograms = self.counts.histograms
        return {self.classes[i]: metrics.compute_auroc(histograms[i]) for i in self.class_indices}

    def _compute_patient_shares(self, sites: Iterable[str]) -> Floats:
        totals = np.zeros((len(self.classes), 2))
        for site in sites:
            for index, sizes in self.sizes.get(site, {}).items():
                totals[index] += sizes.patients[2], sizes.images[2]
        shares: Floats = totals[:, 0] / np.maximum(totals[:, 1], 1)
        return shares

    def _score(
        self, estimator: Estimator, site_counts: Collection[SiteCounts], indices: Sequence[int]
    ) -> SiteScores:
        images, confusion, per_class = count_images(site_counts), estimator.counts.confusion, {}
        for index in indices:
            values = estimator.compute_class_values(index)
            if is_suppressed := bool(images[index] and not confusion[index].any()):
                values = dict.fromkeys(values)
            per_class[self.classes[index]] = ClassScores(
                test_images=images[index],
                predictions=confusion[:, index].sum(),
                suppressed=is_suppressed,
                intervals=estimator.compute_class_intervals(index, values),
                **{name: value for name, value in values.items() if name != "auroc"},
            )
        values = estimator.compute_overall_values() | {"accuracy": compute_accuracy(site_counts)}
        return SiteScores(
            test_images=images.total(),
            accuracy=values["accuracy"],
            majority_accuracy=metrics.compute_ratio(
                max(images.values(), default=0), images.total()
            ),
            balanced_accuracy=values["balanced_accuracy"],
            per_class=per_class,
            intervals=estimator.compute_overall_intervals(values),
        )


def drop_missing(intervals: Mapping[str, Interval | None]) -> dict[str, Interval]:
    return {name: interval for name, interval in intervals.items() if interval}
