"""Signatures that are found by trying a mistake on the reference, to see whether it then agrees."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from workbench.diagnosis.evidence import Evidence, fitted_gain
from workbench.layers.bounded import Arithmetic
from workbench.numerics.arrays import Array
from workbench.numerics.formats import BFLOAT16, FLOAT16, FLOAT32, FORMATS, Format
from workbench.reports.overview import error_of
from workbench.reports.report import Finding
from workbench.tensors.convert import LANES
from workbench.tensors.layout import Layout
from workbench.testcases.evaluate import expectations, values

_LARGEST = 1 << 20  # elements; each reading of an input costs a run of the reference
_FEWEST = 4
_MOST = 0.6
_BIAS_SLIPS = {0: "is missing", 2: "is added twice", -1: "is subtracted"}  # by factor
_FEW_ULPS = 4  # of the largest output: the inputs were probably rounded as coarsely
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
    for i, x in enumerate(case.inputs):
        for how, moved in _misplaced(x, evidence.placement.inputs[i], writes=False):
            inputs = [*case.inputs[:i], moved, *case.inputs[i + 1 :]]
            is_usable = x.dtype.kind == "f" or not np.isnan(moved).any()
            if is_usable and _fits(
                evidence, bad, values(case.holding(inputs, case.weights))[evidence.output]
            ):
                return Finding("layout", f"the output is right for input {i} {how}.")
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
    close = np.abs(actual - expected[order]) <= 2 * evidence.expectation.budget[bad].max()
    if (
        np.unique(expected).size >= _FEWEST
        and close.all()
        and not (np.ptp(expected) < 100 * evidence.expectation.budget[bad].max())
    ):
        return Finding(
            "layout", "the values are right, but in the wrong places. Check the indexing."
        )
    return None


def bias(evidence: Evidence, bad: Array) -> Finding | None:
    for name, how, factor, candidate in _other_biases(evidence):
        if _fits(evidence, bad, candidate, everywhere=True):
            return Finding("term", f"the bias {how}: the output is right for {name} × {factor}.")
    return None


def bias_there(evidence: Evidence, bad: Array) -> Finding | None:
    """What is wrong within a pattern of positions."""
    for _, how, _, candidate in _other_biases(evidence):
        if _fits(evidence, bad, np.where(bad, candidate, np.nan)):
            return Finding("term", f"in those elements the bias {how}.")
    return None


def scale_before_bias(evidence: Evidence, bad: Array) -> Finding | None:
    for *_, unbiased in _other_biases(evidence, [0]):
        if np.unique(unbiased).size >= 4 * _FEWEST:
            gain, residual = fitted_gain(unbiased, evidence.actual - (evidence.expected - unbiased))
            if residual < min(abs(gain - 1), abs(gain)) / 10:
                return Finding(
                    "scale",
                    f"before the bias is added, actual ÷ expected is {gain:.6g} throughout. Check the"
                    " constants and the divisor.",
                )
    return None


def _other_biases(
    evidence: Evidence, factors: Iterable[int] = _BIAS_SLIPS
) -> Iterator[tuple[str, str, int, Array]]:
    case = evidence.case
    for name in (name for name in case.weights if "bias" in name or "beta" in name):
        for factor in factors:
            other = case.holding(case.inputs, {**case.weights, name: case.weights[name] * factor})
            yield name, _BIAS_SLIPS[factor], factor, values(other)[evidence.output]


def narrower_format(actual: Array, stored_as: str) -> Format | None:
    """A format that is coarser than the storage, and holds all the values."""
    distinct = np.unique(actual[np.isfinite(actual)])
    if stored_as not in FORMATS or np.sum(distinct != np.rint(distinct)) < _FEWEST:
        return None
    coarser = (each for each in (BFLOAT16, FLOAT16) if each.epsilon > FORMATS[stored_as].epsilon)
    return next((each for each in coarser if (each.round(distinct) == distinct).all()), None)


def narrow_storage(evidence: Evidence, bad: Array) -> Finding | None:
    format = narrower_format(evidence.actual, evidence.layout.dtype)
    if not format or not evidence.error.max() <= _FEW_ULPS * format.ulp(
        np.abs(evidence.expected).max()
    ):
        return None
    return Finding(
        "rounding",
        f"every result is a {format.name} value, and about as near as that format allows. A store or"
        " a cast is narrower than the precision says.",
    )


def narrow_arithmetic(evidence: Evidence, bad: Array) -> Finding | None:
    """The kernel computes in fewer bits than the precision says."""
    if evidence.arithmetic.format != FLOAT32 or evidence.expectation.format is None:
        return None
    if any(w.dtype == np.int8 for w in evidence.case.weights.values()):
        return None  # one step of quantisation is as large as any format's rounding
    actual, expected = evidence.actual, evidence.expected
    for format in (FLOAT16, BFLOAT16):
        narrow = expectations(evidence.case, evidence.placement, Arithmetic(format, format))[
            evidence.output
        ]
        if not (evidence.error[bad] <= narrow.limit[bad]).all():
            continue
        if np.isinf(narrow.limit[bad]).all() and np.mean(np.isfinite(actual[bad])) < 0.5:
            return Finding(
                "overflow",
                f"{bad.sum():,} elements are wrong just where a sum or a square passes {format.largest:.5g}."
                f" It is held in {format.name}: keep it in float32.",
            )
        emulated = values(evidence.case, Arithmetic(format, mode="emulate"))[evidence.output]
        signed, would_be = ((y - expected)[bad] for y in (actual, emulated))
        # Noise has about the size that such arithmetic gives, and no lean.
        is_noise = abs(signed.mean()) < np.abs(signed).mean() / 2
        is_alike = 1 / 16 < np.median(np.abs(signed)) / np.median(np.abs(would_be)) < 2
        if is_noise and is_alike and evidence.over_budget.mean() > 0.2:
            return Finding(
                "rounding",
                f"the errors have the size of {format.name} arithmetic, not of float32. Look for an"
                " accumulator, a weight or an intermediate that is narrower than the precision says.",
            )
        lost, would_lose = (np.abs(expected[bad]) - np.abs(y[bad]) for y in (actual, emulated))
        if (lost > 0).all() and np.median(np.abs(lost - would_lose) / lost) < 0.3:
            return stagnation(evidence, bad, format.name)
    return None


def stagnation(evidence: Evidence, bad: Array, format: str) -> Finding:
    share = np.median(evidence.actual[bad] / evidence.expected[bad])
    return Finding(
        "overflow",
        f"results are too small, at {share:.2g} of their value: a {format} sum stops growing once its"
        " terms are under half an ulp. Accumulate in float32, or in blocks.",
    )


_GAPS_IGNORED = Finding(
    "layout",
    "the output ends early, by just the gaps between channels: the kernel steps by the channel's"
    " size, not by cstep.",
)


def _stops_short(evidence: Evidence, bad: Array) -> bool:
    layout = evidence.layout
    places = layout.read(np.arange(layout.blocks * layout.cstep * layout.pack))
    missed = places >= layout.blocks * layout.size * layout.pack
    return bool(bad.sum() >= max(2, 0.9 * missed.sum()) and not (bad & ~missed).any())


def _fits(
    evidence: Evidence, bad: Array, candidate: Array, everywhere: bool = False, share: float = 0.95
) -> bool:
    """The candidate matches where the expected values do not. NaN in it stands for unknown memory."""
    e, known = evidence.expectation, ~np.isnan(candidate)
    finite = np.isfinite(e.budget) & np.isfinite(e.value)
    slack = 2 * np.maximum(e.budget, np.median(e.budget[finite]) if finite.any() else 0)
    if e.format:
        slack = slack + e.format.ulp(np.where(known, candidate, 0))
    matches, telling = error_of(candidate, evidence.actual) <= slack, bad & known
    enough = min(_FEWEST, bad.size) if everywhere else _FEWEST
    if telling.sum() < max(enough, bad.sum() / 4):
        return False
    misses = (np.median(error_of(each, evidence.actual)[telling]) for each in (candidate, e.value))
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
