"""A user's own reference. Its allowance is estimated by perturbing its inputs."""

import inspect
import itertools
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial, reduce
from typing import Any

import numpy as np

from workbench.errors import WorkbenchError, require
from workbench.layers.bounded import CHEAP, Arithmetic, Bounded
from workbench.layers.record import Layer, Weight
from workbench.numerics.arrays import Array, as_array, checked_shape, is_float

NOTE = "The allowance was estimated by perturbing the inputs of your reference."
_DTYPES = ("float32", "float16", "int8", "uint8", "int16", "int32", "bool")
_TRIALS, _EDGE_TRIALS, _POKES = 12, 6, 8
_LARGER = 4  # than a typical input: the intermediates that a whole result may have come through
_NUDGE = 2.0**-22
_OPERATIONS = 4  # roundings assumed for each output, on top of its sum

# The only record without samples: its parameters, weights and shapes are whatever the user gives.
RECORD = Layer(
    name="custom",
    shapes=lambda p, shapes: [],
    reference=lambda p: [],
    samples=(),
    dtypes=lambda p: _DTYPES,
    in_ncnn=False,
)


def weights(supplied: Mapping[str, Array]) -> dict[str, Weight]:
    return {name: Weight(array.shape) for name, array in supplied.items()}


def call(
    function: Callable[..., Any],
    params: Mapping[str, Any],
    inputs: Sequence[Array],
    weights: Mapping[str, Array],
) -> list[Array]:
    """Call it on float64 inputs, with those weights and parameters that it has keywords for."""
    keywords = {**params, **{name: _wide(array) for name, array in weights.items()}}
    accepted: Mapping[str, Any] = {}
    with suppress(ValueError):  # a function written in C may have no signature
        accepted = {} if isinstance(function, np.ufunc) else inspect.signature(function).parameters
    if not any(each.kind is each.VAR_KEYWORD for each in accepted.values()):
        keywords = {name: value for name, value in keywords.items() if name in accepted}
    try:
        with np.errstate(all="ignore"):
            result = function(*map(_wide, inputs), **keywords)
    except Exception as error:
        raise WorkbenchError(f"reference raised {type(error).__name__}: {error}") from error
    results = result if isinstance(result, tuple) else (result,)
    outputs = [np.atleast_1d(as_array("the result of reference", y)) for y in results]
    require(outputs, "reference returned no arrays.")
    for y in outputs:
        checked_shape("the result of reference", y.shape)
    return outputs


def estimate(
    function: Callable[..., Any],
    params: Mapping[str, Any],
    inputs: Sequence[Array],
    weights: Mapping[str, Array],
    arithmetic: Arithmetic,
) -> list[Bounded]:
    def results(change: Callable[[Array], Array], index: int | None = None) -> list[Array]:
        """With every float array changed, or only the input at `index`."""
        xs = [
            change(x) if i == index or (index is None and is_float(x)) else x
            for i, x in enumerate(inputs)
        ]
        ws = {k: change(w) if index is None else w for k, w in weights.items()}
        return [y.astype(np.float64) for y in call(function, params, xs, ws)]

    exact = call(function, params, inputs, weights)
    values = [y.astype(np.float64) for y in exact]
    if arithmetic.mode != "bounds":
        return [Bounded(value, arithmetic) for value in values]
    rng = np.random.default_rng(0)
    format, staging = arithmetic.format, arithmetic.staging or arithmetic.format
    trials = [results(partial(_jittered, rng, _NUDGE)) for _ in range(_TRIALS)]
    # Within a few roundings of a step, such as a floor's, either side is right.
    # Each element goes its own way, and then the other: scaling them all may change nothing.
    edges = [
        results(partial(np.multiply, np.float64(1 + side * format.epsilon))) for side in (-2, 2)
    ]
    changes = (_jittered,) if any(map(is_float, exact)) else (_jittered, _shifted)
    for change, seed, side in itertools.product(changes, range(_EDGE_TRIALS), (-2, 2)):
        edges.append(results(partial(change, np.random.default_rng(seed), side * format.epsilon)))

    def poked(x: Array) -> Array:
        copy = x.astype(np.float64) if is_float(x) else x.copy()
        spot = rng.integers(x.size)
        copy.flat[spot] = (
            copy.flat[spot] * (1 + _NUDGE) + _NUDGE if is_float(x) else not copy.flat[spot]
        )
        return copy

    # How many outputs one input element reaches tells how many terms one output has.
    terms = np.zeros(len(values))
    for index, x in enumerate(inputs):
        reached = [
            [np.sum(np.abs(a - b) > 0) for a, b in zip(results(poked, index), values, strict=True)]
            for _ in range(_POKES)
        ]
        terms += np.max(reached, axis=0) * x.size / [value.size for value in values]
    outputs = []
    for i, value in enumerate(values):
        size, count = np.abs(value), terms[i] + _OPERATIONS
        edge = reduce(np.fmax, (np.abs(each[i] - value) for each in edges))
        if not is_float(exact[i]):  # indices, counts and flags do not round
            outputs.append(Bounded(value, arithmetic, np.zeros_like(edge), edge))
            continue
        response = np.sqrt(np.mean([(trial[i] - value) ** 2 for trial in trials], axis=0)) / _NUDGE
        scale = response + size
        typical = np.median(scale[np.isfinite(scale)]) if np.isfinite(scale).any() else 0
        budget = 4 * np.sqrt(count) * format.roundoff * scale + format.smallest
        limit = 2 * budget + edge + count * format.roundoff * (np.sqrt(count) * response + size)
        # A formula that cancels holds its error relative to typical outputs, or to its input.
        limit += CHEAP * (size + typical) + staging.epsilon * scale + format.smallest_normal
        limit += sum(
            2 * format.epsilon * np.abs(x) for x in inputs if x.shape == value.shape and is_float(x)
        )
        outputs.append(
            Bounded(value, arithmetic, budget, np.where(scale > format.largest, np.inf, limit))
        )
    return outputs


def _jittered(rng: np.random.Generator, size: float, x: Array) -> Array:
    return x * (1 + size * rng.standard_normal(x.shape))


def result_type(result: Array) -> str:
    """The type of a kernel's output."""
    if is_float(result):
        return "float32"
    return result.dtype.name if result.dtype.name in _DTYPES else "int32"


def _shifted(rng: np.random.Generator, size: float, x: Array) -> Array:
    """As if it had been added to something larger, and rounded. A zero stays exact."""
    finite = np.abs(x[np.isfinite(x)])
    return x + size * _LARGER * np.median(finite if finite.size else 0) * (
        x != 0
    ) * rng.standard_normal(x.shape)


def _wide(array: Array) -> Array:
    kind = array.dtype.kind
    return array.astype(np.int64 if kind in "iu" else bool if kind == "b" else np.float64)
