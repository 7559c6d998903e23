"""Name the term that a probe has narrowed a fault down to."""

import math
from bisect import bisect_left
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np

from workbench.diagnosis.fitting import Fit, Fitter
from workbench.numerics.arrays import error_of, over
from workbench.programs.graph import Node, term_shape
from workbench.programs.mutants import fate, missing, without
from workbench.programs.primitives import Reduce
from workbench.reports.report import Finding

_FATES = (1, -1)  # as amounts of a mutant: dropped, and counted twice


class WrongTerm(NamedTuple):
    finding: Finding
    has_a_fate: bool  # if not, the fault may lie after the sum, in that term's column


def named_term(node: Node, term: int, probe: Callable[..., Fitter]) -> WrongTerm | None:
    """`probe` runs the kernel on some terms alone. This one is named only if others are right."""

    @cache
    def damage(term: int) -> float:
        fitter = probe(term)
        error, expected = fitter.oracle.error(fitter.actual), fitter.oracle.expected
        return float(np.fmin(over(np.abs(error).max(), np.abs(expected).max()), 1))

    def is_wrong(other: int) -> bool:
        return damage(other) > damage(term) / 4

    shape = term_shape(node)
    count = math.prod(shape)
    if term == count:  # a bias comes after the others
        mutant = missing(node, node.operands[2])
    else:
        index, terms = [int(i) for i in np.unravel_index(term, shape)], np.ones(shape, bool)
        for axis, length in enumerate(shape):

            def is_wrong_at(other: int, axis: int = axis) -> bool:
                moved = (*index[:axis], other, *index[axis + 1 :])
                return is_wrong(int(np.ravel_multi_index(moved, shape)))

            along = np.indices(shape)[axis]
            if (
                is_wrong_at(length - 1)
                and not is_wrong_at(length // 2)
                and index[axis] > length // 2
            ):
                terms &= along >= bisect_left(
                    range(length), True, length // 2, index[axis], key=is_wrong_at
                )
            elif not all(map(is_wrong_at, {0, length // 2, length - 1})):
                terms &= along == index[axis]
        mutant = without(node, terms)
    right = [each for each in (count // 2, 0, count - 1) if not is_wrong(each)]
    if not right or (terms.all() if term < count else len(right) < 3):
        return None
    # A sum that divides is zero without its only term, so it gets a right one for company.
    fitter = probe(term, right[0]) if isinstance(node.op, Reduce) and mutant.says else probe(term)
    for amount in _FATES if mutant.says else _FATES[:1]:
        # Loosely, since a kernel that drops a term may leave it out of its count and its mean too.
        arrays = (fitter.oracle.mutated(mutant, amount), fitter.oracle.expected)
        left, whole = (np.fmin(error_of(each, fitter.actual), 1e30)[fitter.bad] for each in arrays)
        if left.max(initial=0) < whole.max(initial=0) / 12:
            finding = Fit(mutant, amount, 0).finding
            seen = f"That is so in {fitter.bad.sum():,} of {fitter.bad.size:,} outputs of a probe."
            return WrongTerm(Finding(finding.kind, f"{finding.message} {seen}"), True)
    if getattr(node.op, "how", "") != "sum":
        return None
    # Such as a key that a mask should hide, or one that the sums after this one lose too.
    advice = "Others are right. Check the bounds of the loop over it, and any mask."
    return WrongTerm(Finding("term", f"{fate(node, terms, 'handled wrongly in')}. {advice}"), False)
