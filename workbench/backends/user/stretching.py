"""Call a function on large tensors that are made of a few rows, where they are, and keep those rows."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from workbench.backends.base import Stretch
from workbench.backends.user.lending import Loan
from workbench.errors import Crashed
from workbench.numerics.cut import Cut
from workbench.references.trees import leaves
from workbench.testcases.spec import Spec, is_torch


def stretched(
    call: Callable[[list[Any]], Any], loans: Sequence[Loan], stretch: Stretch, pattern: int
) -> list[Any]:
    """`loans` has the inputs, and then any outputs that the kernel is given."""
    cuts = [*stretch.inputs, *stretch.outputs][: len(loans)]
    wholes = [*stretch.specs, *[None] * len(stretch.outputs)]
    large = [
        _spread(loan.tensor, cut, spec, pattern) if cut and cut.rows else loan.tensor
        for loan, cut, spec in zip(loans, cuts, wholes, strict=False)
    ]
    results = [y for y in leaves(call(large)) if y is not None]
    for loan, cut, tensor in zip(loans, cuts, large, strict=True):
        if tensor is not loan.tensor and cut:  # it may have worked in place
            _plain(loan.tensor)[...] = cut.of(_plain(tensor))
    for i, (y, cut) in enumerate(zip(results, stretch.outputs, strict=False)):
        if cut.rows and (shape := tuple(np.shape(y))) != cut.shape:
            raise Crashed(f"The kernel gave shape {shape}, where the reference gives {cut.shape}.")
        results[i] = cut.of(_plain(y))
    return results


def _plain(tensor: Any) -> Any:
    return tensor.detach() if is_torch(tensor) else tensor


def _spread(small: Any, cut: Cut, spec: Spec | None, pattern: int) -> Any:
    large = cut.spread(_plain(small))
    if spec and is_torch(small) and (spec.strides or spec.offset):
        strides = spec.strides or large.stride()
        reach = sum((n - 1) * step for n, step in zip(spec.shape, strides, strict=True))
        room = large.new_full((spec.offset + reach + 1,), np.nan)
        large = room.as_strided(spec.shape, strides, spec.offset).copy_(large)
    elif spec and (spec.strides or spec.offset):
        view = Loan(spec, None, pattern, "numpy").tensor
        view[...] = large
        large = view
    return large.requires_grad_(small.requires_grad) if is_torch(small) else large
