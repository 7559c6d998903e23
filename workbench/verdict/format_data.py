"""The data that is added for a tensor in a narrow format, and for a kernel that quantises."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from numpy.random import Generator

from workbench.numerics.arrays import Array
from workbench.numerics.formats import SMALL_FLOATS
from workbench.numerics.scaled import Scaled
from workbench.programs.primitives import Quantize
from workbench.testcases.case import Case
from workbench.testcases.function_case import FunctionCase
from workbench.testcases.spec import Spec


def has_formats(case: Case) -> bool:
    return isinstance(case, FunctionCase) and (
        any(s.varies and s.is_narrow for s in case.specs) or bool(_rounded_to(case))
    )


def _rounded_to(case: FunctionCase) -> list[Scaled]:
    ops = (node.op for node in case.recording.program.live)
    return list(dict.fromkeys(op.format for op in ops if isinstance(op, Quantize)))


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
    if any(spec.scaled for spec in base.specs) and not all(s.is_narrow for s in base.specs):
        inputs = list(map(_under_a_code, base.specs, base.inputs))
        yield "positive values just under an 8-bit code", base.holding(inputs, {})
    for format in _rounded_to(base):
        for i, x in enumerate(base.inputs):
            is_blocks = x.shape[-1] > 1 and x.shape[-1] % format.block == 0
            for name, values in _to_quantize(format, x) if is_blocks and base.varies(i) else ():
                inputs = [*base.inputs[:i], values, *base.inputs[i + 1 :]]
                yield f"{name} in {base.specs[i].name}", base.holding(inputs, {})


def _under_a_code(spec: Spec, x: Array) -> Array:
    """Activations that lose almost a whole step, all one way, if their quantiser truncates."""
    if spec.is_narrow or not spec.varies:
        return np.abs(x)
    return np.where(np.arange(x.shape[-1]) % 32, np.floor(8 * np.abs(x)) + 15 / 16, 127) / 128


def _uneven(format: Scaled, x: Array) -> Iterator[tuple[str, Array]]:
    """Ordinary blocks all have much the same scale, so one would do for another."""
    blocks = _blocks(format, x)
    yield "blocks of unlike scales", x * 2.0 ** -(blocks * 3 % 7)
    yield "a block of zeros", x * (blocks % 3 != min(1, blocks.max()))


def _blocks(format: Scaled, x: Array) -> Array:
    """For each value, the number of the scale that it takes."""
    terms = format.terms_of(x)
    places = np.arange(terms.scales.size).reshape(terms.scales.shape)
    return np.broadcast_to(terms.spread(places), x.shape)


def _to_quantize(format: Scaled, x: Array) -> Iterator[tuple[str, Array]]:
    """A quantiser goes wrong in finding the ends of a block's range."""
    yield from _uneven(format, x)
    blocks = _blocks(format, x)
    signs, flat = 1 - blocks % 2 * 2, blocks.ravel()
    yield "blocks of one sign", (np.abs(x) + 1) * signs
    starts, ends = (np.diff(flat, **{side: -1}) != 0 for side in ("prepend", "append"))
    for name, places in (("start", starts), ("end", ends)):
        yield f"a spike at the {name} of each block", x + places.reshape(x.shape) * signs * 4


def _of_scaled(spec: Spec, x: Array) -> Iterator[tuple[str, Spec]]:
    format, rng = spec.scaled, np.random.default_rng(3)
    assert format is not None
    for name, values in _uneven(format, x):
        yield name, spec.holding(values)
    usual = format.quantize(x)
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
