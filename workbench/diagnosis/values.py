"""Signatures in what the bad elements hold."""

from collections.abc import Iterator

import numpy as np

from workbench.diagnosis.evidence import Evidence
from workbench.diagnosis.position import beyond_chance, extent, listed
from workbench.numerics.arrays import Array
from workbench.programs.mutants import has_exp
from workbench.reports.report import Finding

_FEWEST = 4  # different values, to fit anything to
_EXP_OVERFLOWS = 5.5  # the least at which exp(2x) leaves float16


def unwritten(evidence: Evidence, bad: Array) -> Finding | None:
    mask, held = evidence.unwritten, "the fill pattern"
    if mask is None:
        x = evidence.case.inputs[0] if evidence.case.inputs else None
        if x is None or x.shape != bad.shape or (evidence.actual[bad] != x[bad]).any():
            return None
        if _is_whole(x[bad]) and np.unique(x[bad]).size < _FEWEST:
            return None  # such values agree by chance
        mask, held = bad, "the layer's input"
    return Finding(
        "unwritten",
        f"{mask.sum():,} of {mask.size:,} elements still hold {held}: no store reached them."
        f"{extent(evidence, mask)} Check the work size and the loop bounds.",
    )


def zeros(evidence: Evidence, bad: Array) -> Finding | None:
    if bad.sum() < _FEWEST or evidence.actual[bad].any():
        return None
    return Finding(
        "unwritten",
        f"all {bad.sum():,} bad elements are exactly zero, as if no store had reached them."
        f"{extent(evidence, bad)}",
    )


def scale(evidence: Evidence, bad: Array) -> Finding | None:
    """A gain for each channel. One for the whole output is a mutant's to find."""

    def gain(channel: int) -> float | None:
        arrays = (evidence.expected, evidence.actual, evidence.budget)
        expected, actual, budget = (x[channel].ravel() for x in arrays)
        if np.unique(expected).size < _FEWEST or not np.isfinite(actual).all():
            return None
        fitted = actual @ expected / (expected @ expected)
        residual, whole = map(np.linalg.norm, (actual - fitted * expected, expected))
        noise = 2 * max(1, abs(fitted)) * np.linalg.norm(budget)
        noise += 0 if evidence.format else expected.size**0.5
        is_constant = residual <= min(noise, whole * abs(fitted - 1) / 3, whole * abs(fitted) / 3)
        return fitted if is_constant else None

    channels = np.flatnonzero(bad.reshape(len(bad), -1).any(1))
    gains = [gain(int(channel)) for channel in channels]
    # A channel whose gain is nearly 1 cannot be fitted, so most will do.
    fitted = [f"{each:.4g}" for each in gains if each]
    name = evidence.axes[0]
    name, where = (
        (name, f"at {name} =") if evidence.case.record.is_users else ("channel", "in channels")
    )
    # Where a channel shares one sum, any error in that sum is a gain.
    if len(fitted) >= 0.8 * len(gains) and evidence.fitter.oracle.independent > len(bad):
        return Finding(
            "scale",
            f"actual ÷ expected is constant within each bad {name}: {listed(fitted)} {where}"
            f" {listed(c for c, each in zip(channels, gains, strict=True) if each)}."
            " Check which scale each gets.",
            ((0, tuple(channels.tolist())),),
        )
    return None


def formula(evidence: Evidence, bad: Array) -> Finding | None:
    """The error follows a value, and has a knee."""
    broken = bad & ~np.isfinite(evidence.actual)
    breaks = broken.sum() > bad.sum() / 2
    bad = broken if breaks else bad  # the rest are likely to share a row with these
    advice = (
        "Check the formula, and any clamp, for that range."
        if not breaks
        else "An intermediate overflows there, as exp does in tanh, softplus or a softmax without"
        " its maximum."
        if has_exp(evidence.fitter.oracle.program)
        else "An intermediate overflows there, or is divided by zero."
    )
    fits: list[tuple[int, int, int, str]] = []
    share = np.median((evidence.error / np.abs(evidence.expected))[bad])
    for name, key in _keys(evidence):
        ends = key[bad].min(), key[bad].max()
        below, above = key[key < ends[0]], key[key > ends[1]]
        inside = (key >= ends[0]) & (key <= ends[1])
        # Where the same share of error would not have shown, being right says nothing.
        could_show = share * np.abs(evidence.expected[~inside]) > evidence.budget[~inside]
        if (
            np.isfinite(ends).any()
            and (could_show.sum() > could_show.size / 4 or not share < 0.99)
            and (below.size or above.size)
            and beyond_chance(inside, bad, free=2 * bool(below.size and above.size), dense=0.6)
        ):
            limits = [
                f"at least {ends[0]:.4g} (it is right at {below.max():.4g})" for _ in below[:1]
            ]
            limits += [
                f"at most {ends[1]:.4g} (it is right at {above.min():.4g})" for _ in above[:1]
            ]
            message = f"the output is wrong where {name} is {' and '.join(limits)}. {advice}"
            fits.append((inside.sum(), len(limits), len(fits), message))
    if fits:
        return Finding("formula", min(fits)[-1])
    x, case = evidence.input, evidence.case
    if (
        x is None
        and breaks
        and len(case.inputs) == 1
        and not case.weights
        and (top := case.inputs[0].max()) > _EXP_OVERFLOWS
    ):
        return Finding(
            "formula", f"the output is not finite for inputs of up to {top:.4g}. {advice}"
        )
    if x is not None and np.isinf(x[bad]).all():
        return Finding("formula", "the output is wrong just where the input is infinite.")
    if x is None or not np.isfinite(x).all():
        return None
    least = np.abs(x[bad]).min()
    if (breaks or np.abs(evidence.actual[bad]).min() > 1e30) and (
        least > _EXP_OVERFLOWS or len(np.unique(x[bad])) == 1
    ):
        inputs = (
            f"an input of {x[bad][0]:.4g}"
            if len(np.unique(x[bad])) == 1
            else f"inputs of size {least:.4g} and up"
        )
        return Finding(
            "formula", f"the output is {evidence.actual[bad][0]:.4g} for {inputs}. {advice}"
        )
    signed = (evidence.actual - evidence.expected).ravel()[np.argsort(x, axis=None)]
    if (
        np.unique(x).size >= 32
        and np.median(np.abs(np.diff(signed))) < np.median(np.abs(signed)) / 8
    ):
        return Finding("formula", f"the error is a smooth function of the input. {advice}")
    return None


def whole_steps(evidence: Evidence, bad: Array) -> Finding | None:
    """Single steps at ties, or saturation."""
    format, expected, actual = evidence.format, evidence.expected, evidence.actual
    if format is None and evidence.layout.dtype != "bool":
        info = np.iinfo(evidence.layout.dtype)
        if (np.abs(expected[bad]) >= info.max).all():
            return Finding(
                "rounding",
                f"only saturated results are wrong, such as {actual[bad][0]} for {expected[bad][0]:.0f}."
                " Check the clamp before the store.",
            )
    step = np.abs(actual - expected)[bad]
    rounds = format is None or not all(map(_is_whole, evidence.case.inputs))
    if (
        rounds
        and (step == 1).all()
        and _is_whole(expected)
        and "weight_data" not in evidence.case.weights
    ):
        return Finding(
            "rounding",
            f"{bad.sum():,} whole results are off by exactly one.{extent(evidence, bad)} Check how ties and"
            " fractions are rounded, in the vector body and in the remainder.",
        )
    return None


def _keys(evidence: Evidence) -> Iterator[tuple[str, Array]]:
    x, axis = evidence.input, evidence.case.params.get("axis")
    if x is not None:
        x = x.astype(np.float64)
        yield "the input", x
        yield "the input's size", np.abs(x)
        if isinstance(axis, int):
            yield (
                "the largest input of the row",
                np.broadcast_to(x.max(axis, keepdims=True), x.shape),
            )
    # A fault elsewhere hides under a ReLU's zeros, so only a clamp counts as following the result.
    if (
        np.unique(evidence.actual[evidence.wrong]).size <= 2
        or np.unique(evidence.expected[evidence.wrong]).size <= 2
    ):
        yield "the expected value", evidence.expected
        yield "the expected value's size", np.abs(evidence.expected)


def _is_whole(values: Array) -> bool:
    return bool((values == np.rint(values)).all())
