"""Name the term that a probe has narrowed a fault down to."""

import math
from collections.abc import Callable

import numpy as np

from workbench.diagnosis.fitting import Fit, Fitter
from workbench.programs.graph import Node, term_shape
from workbench.programs.mutants import missing, without
from workbench.reports.report import Finding

_FATES = (1, -1)  # as amounts of a mutant: dropped, and counted twice


def named_term(
    node: Node, term: int, single: Fitter, is_wrong: Callable[[int], bool]
) -> Finding | None:
    """`single` has the probe of that term alone. It is named only if other terms are right."""
    shape = term_shape(node)
    if term == math.prod(shape):  # a bias comes after the others
        mutant = None if is_wrong(term // 2) else missing(node, node.operands[2])
    else:
        index, terms = np.unravel_index(term, shape), np.ones(shape, bool)
        for axis, length in enumerate(shape):
            others = {0, length // 2, length - 1} - {index[axis]}
            moved = ((*index[:axis], other, *index[axis + 1 :]) for other in others)
            if not all(is_wrong(int(np.ravel_multi_index(each, shape))) for each in moved):
                terms &= np.indices(shape)[axis] == index[axis]
        mutant = None if terms.all() else without(node, terms)
    for amount in _FATES if mutant else ():
        assert mutant is not None
        if single.matches(single.oracle.mutated(mutant, amount), single.bad) is not None:
            finding = Fit(mutant, amount, 0).finding
            count = f"That is so in {single.bad.sum():,} of {single.bad.size:,} outputs of a probe."
            return Finding(finding.kind, f"{finding.message} {count}")
    return None
