"""The data that is added for a tensor in a narrow format. It is made of that format's own codes."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from numpy.random import Generator

from workbench.numerics.arrays import Array
from workbench.numerics.formats import SMALL_FLOATS
from workbench.testcases.case import Case
from workbench.testcases.function_case import FunctionCase
from workbench.testcases.spec import Spec


def has_formats(case: Case) -> bool:
    return isinstance(case, FunctionCase) and any(s.varies and s.is_narrow for s in case.specs)


def format_data(base: Case) -> Iterator[tuple[str, Case]]:
    """From a case of ordinary values. One tensor is changed at a time, within its domain."""
    assert isinstance(base, FunctionCase)
    for i, (spec, x) in enumerate(zip(base.specs, base.inputs, strict=True)):
        sets = _of_scaled if spec.scaled else _of_small if spec.dtype in SMALL_FLOATS else None
        for name, other in sets(spec, x.reshape(spec.shape)) if sets and spec.varies else ():
            assert other.values is not None
            if np.array_equal(base.domain(i).fit(other.values), other.values):
                specs = (*base.specs[:i], other, *base.specs[i + 1 :])
                yield f"{name} in {spec.name}", base.holding_specs(specs)
    if sum("float8" in spec.dtype for spec in base.specs) > 1:  # a sum that cuts loses most here
        inputs = [np.abs(x) if base.varies(i) else x for i, x in enumerate(base.inputs)]
        yield "positive values", base.holding(inputs, {})


def _of_scaled(spec: Spec, x: Array) -> Iterator[tuple[str, Spec]]:
    format, rng = spec.scaled, np.random.default_rng(3)
    assert format is not None
    usual = format.quantize(x)

    groups = format.terms(usual)
    places = np.arange(groups.scales.size).reshape(groups.scales.shape)
    # Ordinary blocks all have much the same scale, so one would do for another.
    yield "blocks of unlike scales", spec.holding(x * groups.spread(2.0 ** -(places * 3 % 7)))
    yield "a block of zeros", spec.holding(x * groups.spread(places % 3 != min(1, places.max())))
    extremes = {name: _extreme(rng, usual[name], ends) for name, ends in format.ranges.items()}
    yield "the extreme codes", spec.with_parts(format.pack(usual | extremes))
    yield "a tiny scale", spec.holding(x * format.tiny)


def _extreme(rng: Generator, usual: Array, ends: tuple[int, ...]) -> Array:
    """Half of them at random; and a row at each end, whose sum is the largest there can be."""
    drawn = np.where(rng.random(usual.shape) < 0.5, usual, rng.choice(ends, usual.shape))
    rows = drawn.reshape(-1, usual.shape[-1])
    if len(rows) > 2:
        rows[0], rows[-1] = ends[0], ends[-1]
    return rows.reshape(usual.shape).astype(usual.dtype)


def _of_small(spec: Spec, x: Array) -> Iterator[tuple[str, Spec]]:
    format = SMALL_FLOATS[spec.dtype]
    largest = np.where(np.abs(x) > 0.5, np.sign(x) * format.largest, 0)
    yield "the largest values", replace(spec, values=largest.astype(np.float32))
    yield "subnormals", spec.holding(x * format.smallest_normal)
