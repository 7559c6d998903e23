"""The noise of a function that we cannot see into, estimated by perturbing its operands."""

import itertools
from collections.abc import Callable, Sequence
from functools import partial, reduce

import numpy as np

from workbench.numerics import calibration
from workbench.numerics.arrays import Array, error_of, is_float
from workbench.programs.errors import Error, Model, within
from workbench.programs.primitives import Opaque

_TRIALS, _EDGE_TRIALS, _POKES = 12, 6, 8
_LARGER = 4  # than a typical input: the intermediates that a whole result may have come through
_NUDGE = 2.0**-22


def estimated(
    op: Opaque, y: Array, xs: Sequence[Array], errors: Sequence[Error], model: Model
) -> Error:
    own = _own(op, y, xs, model)
    # For a whole reference, that has counted the rounding of its inputs.
    return own + _carried(op, y, xs, errors) if op.name and any(errors) else own


def _carried(op: Opaque, y: Array, xs: Sequence[Array], errors: Sequence[Error]) -> Error:
    """Each operand goes to one end of its error: all to the same end, and then each its own way."""
    if not all(np.isfinite(each.bound).all() for each in errors):
        return within(np.array(np.nan))
    rng, bound = np.random.default_rng(0), np.zeros(y.shape)
    for trial in range(_EDGE_TRIALS):
        signs = [rng.choice((-1, 1), x.shape) if trial else 1 for x in xs]
        for side in (1, -1):
            ends = (x + side * s * e.bound for x, s, e in zip(xs, signs, errors, strict=True))
            bound = np.maximum(bound, error_of(y, op.function(*ends)[op.output]))
    return within(np.where(bound < np.inf, bound, np.nan))


def _own(op: Opaque, y: Array, xs: Sequence[Array], model: Model) -> Error:
    def moved(change: Callable[[Array], Array], only: int | None = None) -> Array:
        """How far the result moves with every float operand changed, or `only` one of any type."""
        chosen = [i == only or (only is None and each) for i, each in enumerate(op.is_float)]
        changed = [change(x) if each else x for x, each in zip(xs, chosen, strict=True)]
        return np.abs(op.function(*changed)[op.output] - y)

    format, size, rng = model.arithmetic, np.abs(y), np.random.default_rng(0)
    rounds, edge = is_float(op.function(*xs)[op.output]), np.zeros(y.shape)
    if not model.is_usual:
        # Within a few roundings of a step, such as a floor's, either side is right.
        # Each element goes its own way, and then the other: scaling them all may change nothing.
        steps = [2 * format.epsilon, -2 * format.epsilon]
        changes = [partial(np.multiply, 1 + step) for step in steps]
        kinds = (_jittered,) if rounds else (_jittered, _shifted)
        for kind, seed, step in itertools.product(kinds, range(_EDGE_TRIALS), steps):
            changes.append(partial(kind, np.random.default_rng(seed), step))
        edge = reduce(np.fmax, map(moved, changes))
    if not rounds:  # indices, counts and flags
        return Error(edge * edge, edge)

    def poked(is_float: bool, x: Array) -> Array:
        copy, spot = x.copy(), rng.integers(x.size)
        copy.flat[spot] = x.flat[spot] * (1 + _NUDGE) + _NUDGE if is_float else not x.flat[spot]
        return copy

    # How many outputs one input element reaches tells how many terms one output has.
    count = calibration.UNSEEN_ROUNDINGS + sum(
        max(np.sum(moved(partial(poked, op.is_float[i]), i) > 0) for _ in range(_POKES))
        * (xs[i].size / y.size)
        for i in range(op.inputs)
    )
    trials = [moved(partial(_jittered, rng, _NUDGE)) ** 2 for _ in range(_TRIALS)]
    response = np.sqrt(np.mean(trials, axis=0)) / _NUDGE
    scale, roundoff = response + size, model.accumulator.roundoff
    bound = calibration.UNSEEN_ROUNDINGS * np.sqrt(count) * roundoff * scale + format.smallest
    if model.is_usual:
        return within(bound)
    bound = 2 * bound + edge + count * roundoff * (np.sqrt(count) * response + size)
    # A formula that cancels holds its error relative to typical outputs, or to its input.
    typical = np.median(scale[np.isfinite(scale)]) if np.isfinite(scale).any() else 0
    loss = calibration.FAST if model.precision.functions == "fast" else 2 * format.epsilon
    bound += loss * (size + typical) + (model.staging or format).epsilon * scale
    for x, has_ulps in zip(xs[: op.inputs], op.is_float, strict=False):
        bound += 2 * format.epsilon * np.abs(x) if has_ulps and x.shape == y.shape else 0
    return within(np.where(scale > format.largest, np.nan, bound + format.smallest_normal))


def _jittered(rng: np.random.Generator, size: float, x: Array) -> Array:
    return x * (1 + size * rng.standard_normal(x.shape))


def _shifted(rng: np.random.Generator, size: float, x: Array) -> Array:
    """As if it had been added to something larger, and rounded. A zero stays exact."""
    finite = np.abs(x[np.isfinite(x)])
    typical = np.median(finite) if finite.size else 0
    return x + size * _LARGER * typical * (x != 0) * rng.standard_normal(x.shape)
