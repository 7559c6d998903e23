"""Layout faults, found by reading a tensor in another way to see whether the reference then agrees."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from workbench.diagnosis.evidence import Evidence
from workbench.numerics.arrays import Array, error_of
from workbench.programs.primitives import Input
from workbench.reports.report import Finding
from workbench.tensors.convert import LANES
from workbench.tensors.layout import Layout
from workbench.testcases.oracle import values

_LARGEST = 1 << 20  # elements; each reading of an input costs a run of the reference
_FEWEST = 4
_MOST = 0.6
Readings = Iterator[tuple[str, Array]]


def layout(evidence: Evidence, bad: Array) -> Finding | None:
    case = evidence.case
    for how, moved in _misplaced(evidence.expected, evidence.layout, writes=True):
        if _fits(evidence, bad, moved):
            return Finding("layout", f"the values are right, but the output is {how}.")
    if _stops_short(evidence, bad):
        return _GAPS_IGNORED
    if max(array.size for array in (*case.inputs, *case.weights.values(), bad)) > _LARGEST:
        return None
    live = evidence.fitter.oracle.program.live
    names = {node.op.key: node.op.name for node in live if isinstance(node.op, Input)}
    for i, x in ((i, x) for i, x in enumerate(case.inputs) if i in names):
        for how, moved in _misplaced(x, evidence.placement.inputs[i], writes=False):
            inputs = [*case.inputs[:i], moved, *case.inputs[i + 1 :]]
            is_usable = x.dtype.kind == "f" or not np.isnan(moved).any()
            if is_usable and _fits(
                evidence, bad, values(case.holding(inputs, case.weights))[evidence.output]
            ):
                return Finding("layout", f"the output is right for {names[i]} {how}.")
    rare = bad & _is_rare(evidence.actual)
    for name, array in case.weights.items():
        for how, moved in _reordered(array):
            candidate = values(case.holding(case.inputs, {**case.weights, name: moved}))[
                evidence.output
            ]
            if _fits(evidence, bad, candidate):
                return Finding("layout", f"the output is right for {name} {how}.")
            # A first draft seldom has one fault. Other weights never agree by chance, save at a clamp.
            if _fits(evidence, rare, candidate, share=_MOST):
                return Finding("layout", f"most of the output is right for {name} {how}.")
    return None


def permutation(evidence: Evidence, bad: Array) -> Finding | None:
    expected, actual = evidence.expected[bad], np.sort(evidence.actual[bad])
    order = np.argsort(expected)
    close = np.abs(actual - expected[order]) <= 2 * evidence.budget[bad].max()
    if (
        np.unique(expected).size >= _FEWEST
        and close.all()
        and not (np.ptp(expected) < 100 * evidence.budget[bad].max())
    ):
        return Finding(
            "layout", "the values are right, but in the wrong places. Check the indexing."
        )
    return None


_GAPS_IGNORED = Finding(
    "layout",
    "the output ends early, by just the gaps between channels: the kernel steps by the channel's"
    " size, not by cstep.",
)


def _stops_short(evidence: Evidence, bad: Array) -> bool:
    layout = evidence.layout
    places = layout.read(np.arange(layout.blocks * layout.cstep * layout.pack))
    missed = places >= layout.blocks * layout.size * layout.pack
    return bool(bad.sum() >= max(2, 0.8 * missed.sum()) and not (bad & ~missed).any())


def _fits(evidence: Evidence, bad: Array, candidate: Array, share: float = 0.95) -> bool:
    """The candidate matches where the expected values do not. NaN in it stands for unknown memory."""
    e, known = evidence, ~np.isnan(candidate)
    finite = np.isfinite(e.budget) & np.isfinite(e.expected)
    slack = 2 * np.maximum(e.budget, np.median(e.budget[finite]) if finite.any() else 0)
    if e.format:
        slack = slack + e.format.ulp(np.where(known, candidate, 0))
    matches, telling = error_of(candidate, evidence.actual) <= slack, bad & known
    if telling.sum() < max(_FEWEST, bad.sum() / 4):
        return False
    misses = (
        np.median(error_of(each, evidence.actual)[telling]) for each in (candidate, e.expected)
    )
    is_better = 3 * next(misses) < next(misses)
    return bool(is_better and matches[telling].mean() > share and matches[known].mean() > share)


def _is_rare(values: Array) -> Array:
    _, owner, counts = np.unique(values, return_inverse=True, return_counts=True)
    return (counts[owner] < _FEWEST).reshape(values.shape)


def _misplaced(x: Array, layout: Layout, writes: bool) -> Readings:
    """What a tensor turns into when it is written, or read, in another layout than its own."""
    x, verb = x.astype(np.float64), "written" if writes else "read"

    def places(pack: int, gaps: bool) -> Array:
        step = replace(layout, pack=pack, strides=None).cstep if gaps else layout.size
        channel, position = np.divmod(np.arange(x.size), layout.size)
        return (channel // pack * step + position) * pack + channel % pack

    def crossed(ours: Array, theirs: Array) -> Array:
        memory = np.full(max(ours.max(), theirs.max()) + 1, np.nan)
        memory[theirs if writes else ours] = x.ravel()
        return memory[ours if writes else theirs].reshape(x.shape)

    own, plain = places(layout.pack, gaps=True), np.arange(x.size)
    if layout.strides:
        own = layout.read(np.arange(layout.nbytes // layout.elemsize)).ravel()
        yield f"{verb} as contiguous, ignoring its strides", crossed(own, plain)
        return
    if layout.cstep != layout.size:
        yield (
            f"{verb} with no gap between channels, ignoring cstep",
            crossed(own, places(layout.pack, gaps=False)),
        )
        if layout.pack == 1:  # a kernel that gets plain arrays can have it the other way round
            yield (
                f"{verb} with a gap between channels (cstep), where it has none",
                crossed(plain, own),
            )
    if x.ndim < 2:
        return
    others = {"NHWC": layout.channels, "NCHW": 1, **LANES}
    own_name = next(name for name in reversed(others) if others[name] == layout.pack)
    for name, pack in others.items():
        theirs = places(pack, gaps=False)
        if pack != layout.pack:
            yield f"{verb} as {name} where it is {own_name}", crossed(own, theirs)
        if pack != 1:  # a kernel that gets plain arrays can mix up either way
            yield f"{verb} as {name} where it is NCHW", crossed(plain, theirs)
            yield f"{verb} as NCHW where it is {name}", crossed(theirs, plain)
    yield f"{verb} with h and w exchanged", x.swapaxes(-1, -2).reshape(x.shape)
    yield f"{verb} with h and w exchanged", x.reshape(x.swapaxes(-1, -2).shape).swapaxes(-1, -2)


def _reordered(weights: Array) -> Readings:
    shape, taps = weights.shape, tuple(range(2, weights.ndim))
    if weights.ndim < 2:
        return
    yield (
        "read with inputs and outputs exchanged",
        weights.reshape(weights.swapaxes(0, 1).shape).swapaxes(0, 1),
    )
    yield "read with inputs and outputs exchanged", weights.swapaxes(0, 1).reshape(shape)
    for pack in (pack for pack in LANES.values() if len(weights) % pack == 0):
        packed = weights.reshape(-1, pack, weights[0].size).swapaxes(1, 2)
        unpacked = weights.reshape(packed.shape).swapaxes(1, 2)
        yield (
            f"read as packed by {pack} along its outputs, where it is not",
            unpacked.reshape(shape),
        )
        yield (
            f"packed by {pack} along its outputs, and read as if it were not",
            packed.reshape(shape),
        )
    if taps:
        yield "flipped, as in a true convolution", np.flip(weights, taps)
        yield (
            "read with its last two axes exchanged",
            weights.reshape(weights.swapaxes(-1, -2).shape).swapaxes(-1, -2),
        )
        yield (
            "read as (out, taps, in)",
            np.moveaxis(weights.reshape(np.moveaxis(weights, 1, -1).shape), -1, 1),
        )
        yield (
            "held as (out, taps, in) and read as (out, in, taps)",
            np.moveaxis(weights, 1, -1).reshape(shape),
        )
