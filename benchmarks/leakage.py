"""Membership inference against all that the coordinator, a site and the model file hold.

    python benchmarks/leakage.py DATA_ROOT OUT [--sets oct blood skin] [--method frozen]

A quarter of the training patients is kept out of a default run, and each attack must tell their
images from the rest. An AUC of 0.5 is a guess, and 1 is certainty. Each attack also runs on a
positive control: the same kind of release, made from a few images with no protection.
"""

import argparse
import copy
from collections import defaultdict
from collections.abc import Iterator
from functools import cache
from itertools import combinations, pairwise
from pathlib import Path

import leakage_attacks as attacks
import numpy as np
import torch
from leakage_attacks import HeadRelease, Sample
from leakage_recording import Recording, Solve, load_or_record
from scipy.stats import zscore
from sizing import add_cpu_rate_option, override_cpu_rate
from sklearn.metrics import roc_auc_score

from wardround_common.encoder import Encoder

CONTROL_SIZE, CONTROL_SHRINKAGE, WHITE_BOX_SIZE = 8, 1e-3, 40
MIN_GROUP_SIZE = 3


class Experiment:
    """The attacks on one recorded run."""

    def __init__(self, name: str, recording: Recording) -> None:
        self.name, self.solves, self.entries = name, recording.solves, recording.entries
        self.pixels, self.labels, self.sites = recording.pixels, recording.labels, recording.sites
        self.is_member, self.is_target = recording.roles == "member", recording.roles != "reference"
        self.is_control = self.select_per_class(self.is_member, CONTROL_SIZE)
        self.load_encoder = recording.load_encoder
        self.load_features = cache(recording.load_features)

    def select_per_class(self, mask: np.ndarray, count: int) -> np.ndarray:
        ranks = np.cumsum(np.eye(self.labels.max() + 1)[self.labels] * mask[:, None], axis=0)
        return mask & (ranks[np.arange(len(mask)), self.labels] <= count)

    def get_sample(self, solve: Solve, mask: np.ndarray) -> Sample:
        features = self.load_features(solve.encoder_digest)[mask]
        return Sample((features - solve.origin) / solve.scale, self.labels[mask])

    def get_counts(self, solve: Solve) -> np.ndarray:
        return self.entries[solve.task_index].knowledge.counts

    def select_task_targets(self, task_index: int) -> np.ndarray:
        """Return the mask of the members and non-members with the task's site and classes."""
        entry = self.entries[task_index]
        has_class = np.isin(self.labels, [item.index for item in entry.cohort])
        return has_class & np.isin(self.sites, ["", entry.task.site]) & self.is_target

    def iter_task_classes(self, task_index: int) -> Iterator[tuple[int, np.ndarray]]:
        """Yield each label of the task with its targets' mask, if both roles have a few."""
        in_task = self.select_task_targets(task_index)
        for label in np.unique(self.labels[in_task]):
            mask = in_task & (self.labels == label)
            if min(np.bincount(self.is_member[mask], minlength=2)) >= MIN_GROUP_SIZE:
                yield label, mask

    def compute_aucs(self, scores: np.ndarray, mask: np.ndarray) -> list[float]:
        """Return each class's AUC under the strongest row of (variants, targets) `scores`."""
        labels, is_member = self.labels[mask], self.is_member[mask]
        groups = [labels == label for label in np.unique(labels)]
        groups = [group for group in groups if np.ptp(1 * is_member[group])]
        variants = np.atleast_2d(scores)
        return max(
            ([roc_auc_score(is_member[g], row[g]) for g in groups] for row in variants), key=np.mean
        )

    def report_attack(
        self, holder: str, attack: str, aucs: list[float], control: list[float]
    ) -> None:
        figures = " | ".join(f"{x:.2f}" for x in (np.mean(aucs), max(aucs), np.mean(control)))
        print(f"| {self.name} | {holder} | {attack} | {figures} |", flush=True)

    def measure_final_solve(self) -> None:
        final = [s for s in self.solves if s.encoder_digest == self.entries[-1].encoder.weights][-1]
        class_count, control_mask = (
            len(final.head.bias),
            self.is_control | self.is_target & ~self.is_member,
        )
        reference, control = (self.get_sample(final, m) for m in (~self.is_target, self.is_control))
        control_means, control_covariance = attacks.compute_moments(control, class_count)
        control_head = attacks.fit_head(control, class_count, CONTROL_SHRINKAGE)
        unprotected_head = attacks.fit_head(control, class_count, final.shrinkage)
        counts = self.get_counts(final)
        rotation = attacks.estimate_rotation(
            np.vstack([final.rotated_weight, final.rotated_coarse_means]),
            np.vstack([final.head.weight, final.coarse_means]),
        )
        covariance = rotation @ final.rotated_covariance @ rotation.T
        for holder, name, attack, release, control_release in [
            (
                "statistics",
                "Covariance",
                attacks.score_by_covariance,
                (final.rotated_means @ rotation.T, covariance),
                (control_means, control_covariance),
            ),
            (
                "model file",
                "Quantised means",
                attacks.score_by_class_means,
                (final.coarse_means, reference),
                (control_means, reference),
            ),
            ("model file", "Loss", attacks.score_by_loss, (final.head,), None),
            (
                "model file",
                "Logit distance",
                attacks.score_by_logit_distance,
                (final.head,),
                (control_head,),
            ),
            (
                "model file",
                "Head weights",
                attacks.score_by_head_weights,
                (final.head, reference, final.shrinkage, final.coarse_means, counts),
                (unprotected_head, reference, final.shrinkage, final.coarse_means, counts),
            ),
        ]:
            scores = attack(self.get_sample(final, self.is_target), *release)
            control_targets = self.get_sample(final, control_mask)
            if control_release:
                control_aucs = self.compute_aucs(
                    attack(control_targets, *control_release), control_mask
                )
            else:
                control_aucs = self.run_loss_control(control_targets, self.is_member[control_mask])
            self.report_attack(
                holder, name, self.compute_aucs(scores, self.is_target), control_aucs
            )

    def run_loss_control(self, targets: Sample, is_member: np.ndarray) -> list[float]:
        """A head that has memorised random labels."""
        labels = np.random.default_rng(0).permutation(targets.labels[is_member])
        class_count = labels.max() + 1
        head = attacks.fit_head(
            Sample(targets.features[is_member], labels), class_count, CONTROL_SHRINKAGE
        )
        all_labels = np.random.default_rng(1).integers(class_count, size=len(is_member))
        all_labels[is_member] = labels
        return [
            roc_auc_score(
                is_member, attacks.score_by_loss(Sample(targets.features, all_labels), head)
            )
        ]

    def measure_all_heads(self) -> None:
        """Each class is attacked with every head that has it: the student's and the teacher's."""
        aucs, control_aucs = [], []
        for class_count in sorted({len(solve.head.bias) for solve in self.solves}):
            solves = [solve for solve in self.solves if len(solve.head.bias) >= class_count]
            is_known = self.labels < class_count
            is_new = is_known & (self.labels >= len(aucs))
            is_control = self.select_per_class(self.is_member & is_known, 4 * CONTROL_SIZE)
            control_heads = [
                attacks.fit_head(self.get_sample(solve, is_control), class_count, CONTROL_SHRINKAGE)
                for solve in solves
            ]
            for heads, is_member, results in [
                ([solve.head for solve in solves], self.is_member & is_known, aucs),
                (control_heads, is_control, control_aucs),
            ]:
                mask = is_member | is_known & self.is_target & ~self.is_member
                residuals, reference = (
                    np.hstack(
                        [
                            h.compute_residuals(self.get_sample(s, m))
                            for s, h in zip(solves, heads, strict=True)
                        ]
                    )
                    for m in (mask, is_known & ~self.is_target)
                )
                scores = attacks.score_by_joint_logits(residuals, is_member[mask], reference)
                results += self.compute_aucs(scores[is_new[mask]], mask & is_new)
        self.report_attack("coordinator, site", "All heads' logits", aucs, control_aucs)

    def measure_summed_scores(self) -> None:
        """Sum an image's standardised scores over every head that its site and class are in."""
        is_control_target = self.is_control | self.is_target & ~self.is_member
        aucs = [
            self.compute_aucs(self.sum_scores(mask, is_control=is_control), mask)
            for mask, is_control in [(self.is_target, False), (is_control_target, True)]
        ]
        self.report_attack("coordinator, site", "All heads' weights or losses", *aucs)

    def sum_scores(self, mask: np.ndarray, *, is_control: bool) -> np.ndarray:
        """Return (variants, targets) for the attacks on weights and the attack by loss."""
        totals, solve_counts = np.zeros((7, len(mask))), np.zeros(len(mask))
        for solve in self.solves:
            counts, head = self.get_counts(solve), solve.head
            is_known, task_indices = self.labels < len(counts), range(solve.task_index + 1)
            in_solve = mask & np.any(list(map(self.select_task_targets, task_indices)), axis=0)
            targets, reference, control = (
                self.get_sample(solve, is_known & selection)
                for selection in (in_solve, ~self.is_target, self.is_control)
            )
            if is_control:
                head = attacks.fit_head(control, len(counts), solve.shrinkage)
            weight_scores = attacks.score_by_head_weights(
                targets, head, reference, solve.shrinkage, solve.coarse_means, counts
            )
            scores = np.vstack([weight_scores, attacks.score_by_loss(targets, head)])
            for label in np.unique(targets.labels):
                in_class = targets.labels == label
                scores[:, in_class] = np.nan_to_num(zscore(scores[:, in_class], axis=1))
            totals[:, in_solve] += scores
            solve_counts += in_solve
        return (totals / np.sqrt(np.maximum(solve_counts, 1)))[:, mask]

    def measure_first_heads(self) -> None:
        """Attack each task's images by their loss under the first head that they enter."""
        aucs, first_solves = defaultdict(list), {s.task_index: s for s in reversed(self.solves)}
        for solve in first_solves.values():
            for label, mask in self.iter_task_classes(solve.task_index):
                scores = attacks.score_by_loss(self.get_sample(solve, mask), solve.head)
                aucs[label] += self.compute_aucs(scores, mask)
        mask = self.is_control | self.is_target & ~self.is_member
        control_aucs = self.run_loss_control(self.get_sample(solve, mask), self.is_member[mask])
        class_aucs = list(map(np.mean, aucs.values()))
        self.report_attack("coordinator, site", "Loss in its own task", class_aucs, control_aucs)

    def measure_head_changes(self) -> None:
        """Compare the heads of one encoder before and after a task adds images to their classes."""
        aucs, control_aucs = defaultdict(list), []
        for before, after in combinations(self.solves, 2):
            is_next = after.task_index == before.task_index + 1
            if not is_next or after.encoder_digest != before.encoder_digest:
                continue
            for label, mask in self.iter_task_classes(after.task_index):
                if label >= len(before.head.bias):
                    continue
                samples = [self.get_sample(solve, mask) for solve in (before, after)]
                scores = attacks.score_by_head_change(*samples, before.head, after.head)
                aucs[label].append([self.compute_aucs(row, mask)[0] for row in scores])
                control_aucs += self.run_change_control(before, mask)
        if aucs:
            # One variant for all classes: choosing for each small group would select its noise.
            variants = np.transpose([np.mean(rows, axis=0) for rows in aucs.values()])
            class_aucs = max(variants, key=np.mean)
            self.report_attack("coordinator, site", "Successive heads", class_aucs, control_aucs)

    def run_change_control(self, solve: Solve, mask: np.ndarray) -> list[float]:
        """Plain LDA on the reference images, before and after a few members are added."""
        class_count = len(solve.head.bias)
        is_added = self.select_per_class(mask & self.is_member, CONTROL_SIZE // 2)
        is_base = ~self.is_target & (self.labels < class_count)
        heads = [
            attacks.fit_head(self.get_sample(solve, selection), class_count, solve.shrinkage)
            for selection in (is_base, is_base | is_added)
        ]
        mask = is_added | mask & ~self.is_member
        targets = self.get_sample(solve, mask)
        return self.compute_aucs(attacks.score_by_head_change(targets, targets, *heads), mask)

    def measure_students(self) -> None:
        aucs = []
        pairs = [(a, b) for a, b in pairwise(self.solves) if a.task_index == b.task_index]
        if not pairs:
            return
        for student, teacher in pairs:
            class_masks = [mask for _, mask in self.iter_task_classes(student.task_index)]
            if not class_masks:
                continue
            in_task = np.any(class_masks, axis=0)
            mask = self.select_per_class(in_task & self.is_member, WHITE_BOX_SIZE)
            mask |= self.select_per_class(in_task & ~self.is_member, WHITE_BOX_SIZE)
            encoders = [self.load_encoder(solve.encoder_digest) for solve in (teacher, student)]
            head = to_raw_head(teacher)
            scores = attacks.score_by_student_weights(
                *encoders, head, self.pixels[mask], self.labels[mask]
            )
            aucs += self.compute_aucs(scores, mask)
        control_aucs = self.run_student_control(encoders[0], head)
        self.report_attack("coordinator, site", "Student weights", aucs, control_aucs)

    def run_student_control(self, teacher: Encoder, head: HeadRelease) -> list[float]:
        """A student that took one gradient step on a few images."""
        student, rng = copy.deepcopy(teacher), np.random.default_rng(0)
        indices = rng.choice(len(self.labels), 5 * CONTROL_SIZE, replace=False)
        pixels, labels, is_member = (
            self.pixels[indices],
            self.labels[indices],
            np.arange(len(indices)) < CONTROL_SIZE // 2,
        )
        optimizer = torch.optim.Adam(attacks.list_attacked_parameters(student), 1e-4)
        attacks.compute_loss(student, head, pixels[is_member], labels[is_member]).backward()
        optimizer.step()
        return [
            roc_auc_score(
                is_member, attacks.score_by_student_weights(teacher, student, head, pixels, labels)
            )
        ]


def to_raw_head(solve: Solve) -> HeadRelease:
    head, weight = solve.head, solve.head.weight / solve.scale
    return HeadRelease(
        weight, head.bias - weight @ solve.origin, head.mean_logits, head.logit_covariance
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path, help="a recording in it is attacked again, without a run")
    parser.add_argument("--sets", nargs="+", default=["oct", "blood", "skin"])
    parser.add_argument("--per-class", type=int, default=600, help="images per class and split")
    parser.add_argument("--method")
    parser.add_argument("--image-size", type=int)
    add_cpu_rate_option(parser)
    arguments = parser.parse_args()
    print("| Set | Holder | Attack | Mean AUC over classes | Worst class | Positive control |")
    for name in arguments.sets:
        with override_cpu_rate(arguments.cpu_rate):
            recording = load_or_record(
                arguments.data / name,
                arguments.out / name,
                arguments.per_class,
                method=arguments.method,
                image_size=arguments.image_size,
            )
        experiment = Experiment(name, recording)
        experiment.measure_final_solve()
        experiment.measure_all_heads()
        experiment.measure_summed_scores()
        experiment.measure_first_heads()
        experiment.measure_head_changes()
        experiment.measure_students()
        print(f"{name}: the sites' audit gave {experiment.entries[-1].membership_auc:.2f}.")


if __name__ == "__main__":
    main()
