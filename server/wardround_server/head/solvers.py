"""One solver for each kind of head. Each returns a solution per encoder."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from wardround_common.arrays import Floats, Integers
from wardround_common.models.head import Head
from wardround_common.task_types import SINGLE_LABEL, TaskType
from wardround_server.head.bias_correction import fit_bias_shifts
from wardround_server.head.carried_classes import CarriedClasses
from wardround_server.head.lda import Discriminant
from wardround_server.head.secure_solve import (
    Basis,
    CoarseMoments,
    SecureSolve,
    make_basis,
    round_significand,
)


@dataclass(frozen=True)
class Solution:
    head: Head
    corrected_bias: Floats
    """An alternative to the head's bias. Validation chooses between the two."""
    shrinkage: float | None = None


@dataclass(frozen=True)
class HeadProblem:
    solve: SecureSolve
    moments: Sequence[CoarseMoments]
    counts: Integers
    """(classes,) images that the sites supply. Zero for a carried class."""
    carried: CarriedClasses | None
    task_type: TaskType = SINGLE_LABEL


def solve_lda(problem: HeadProblem) -> list[Solution]:
    """Solve LDA on the pooled features. A carried class has only its quantised mean."""
    carried, bases = problem.carried, list(map(make_basis, problem.moments))
    rotated = problem.solve.sum_rotated_moments(bases, [item.means for item in problem.moments])
    discriminants = [
        Discriminant(*item, problem.counts, problem.task_type, moments.mean_errors)
        for item, moments in zip(rotated, problem.moments, strict=True)
    ]
    shrinkages = [discriminant.select_shrinkage() for discriminant in discriminants]
    results = problem.solve.unrotate_weights(
        list(map(Discriminant.solve_weights, discriminants, shrinkages))
    )
    solutions = []
    for discriminant, shrinkage, result, basis in zip(
        discriminants, shrinkages, results, bases, strict=True
    ):
        biases = round_significand(discriminant.solve_biases(shrinkage))
        head = _to_feature_basis(result.weights, biases, basis)
        if problem.task_type is not SINGLE_LABEL:
            # A carried finding competes with no other, and validation fits every bias.
            head = carried.restore_rows(head) if carried else head
            solutions.append(Solution(head, head.bias, shrinkage))
            continue
        if carried:
            head = carried.adjust_head(head)
            solutions.append(Solution(head, head.bias, shrinkage))
            continue
        margins = result.margin_means + biases[:, None] - biases
        shifts = fit_bias_shifts(margins, result.margin_variances)
        solutions.append(Solution(head, head.bias + shifts, shrinkage))
    return solutions


def solve_diagonal_lda(problem: HeadProblem) -> list[Solution]:
    """Approximate LDA from the coarse moments alone, for a model that is never scored."""
    solutions = []
    for moments in problem.moments:
        basis = make_basis(moments)
        means = (moments.means - basis.origin) / basis.scale
        head = _to_feature_basis(means, -(means**2).sum(axis=1) / 2, basis)
        solutions.append(Solution(head, head.bias))
    return solutions


def solve_nearest_mean(problem: HeadProblem) -> list[Solution]:
    """Take the nearest class mean between unit vectors, the space of the triplet loss."""
    # A uniform scale keeps directions, and brings the means into fixed-point range.
    bases = [
        Basis(np.zeros(len(m.scale)), np.full(len(m.scale), np.abs(m.means).max() + m.scale.max()))
        for m in problem.moments
    ]
    rotated = problem.solve.sum_rotated_moments(bases, None)
    results = problem.solve.unrotate_weights([item.means for item in rotated])
    solutions = []
    for result in results:
        lengths = np.linalg.norm(result.weights, axis=1, keepdims=True)
        head = Head(weight=result.weights / np.maximum(lengths, 1e-12), bias=np.zeros(len(lengths)))
        head = problem.carried.restore_rows(head) if problem.carried else head
        solutions.append(Solution(head, head.bias))
    return solutions


def _to_feature_basis(weights: Floats, biases: Floats, basis: Basis) -> Head:
    weight = weights / basis.scale
    return Head(weight=weight, bias=biases - weight @ basis.origin)
