"""A user's own reference. Its allowance is estimated by perturbing its inputs."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from workbench.errors import WorkbenchError, require
from workbench.layers.bounded import CHEAP, Arithmetic, Bounded
from workbench.layers.record import Layer, Weight
from workbench.tensors.arrays import Array, as_array, checked_shape

NOTE = "The allowance was estimated by perturbing the inputs of your reference."
_TRIALS = 12
_NUDGE = 2.0**-22
_OPERATIONS = 4  # roundings assumed for each output, on top of its sum

# The only record without samples: its parameters, weights and shapes are whatever the user gives.
RECORD = Layer(
    name="custom",
    shapes=lambda p, shapes: [],
    reference=lambda p: [],
    samples=(),
    dtypes=lambda p: ("float32", "float16", "int8", "uint8", "int16", "int32", "bool"),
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
    return [y.astype(np.float64) for y in outputs]


def estimate(
    function: Callable[..., Any],
    params: Mapping[str, Any],
    inputs: Sequence[Array],
    weights: Mapping[str, Array],
    arithmetic: Arithmetic,
) -> list[Bounded]:
    values = call(function, params, inputs, weights)
    if arithmetic.mode != "bounds" or not any(x.dtype.kind == "f" for x in inputs):
        return [Bounded(value, arithmetic) for value in values]
    rng = np.random.default_rng(0)

    def nudged(array: Array) -> Array:
        return array * (1 + _NUDGE * rng.standard_normal(array.shape))

    trials = [
        call(
            function,
            params,
            [nudged(x) for x in inputs],
            {k: nudged(w) for k, w in weights.items()},
        )
        for _ in range(_TRIALS)
    ]
    # How many outputs one input element reaches tells how many terms one output has.
    reached = np.zeros(len(values))
    for index in rng.integers(inputs[0].size, size=_TRIALS):
        x = inputs[0].astype(np.float64)
        x.flat[index] += 1
        moved = call(function, params, [x, *inputs[1:]], weights)
        reached = np.maximum(reached, [np.sum(a != b) for a, b in zip(moved, values, strict=True)])
    format, staging = arithmetic.format, arithmetic.staging or arithmetic.format
    outputs = []
    for i, value in enumerate(values):
        terms = reached[i] * inputs[0].size / value.size + _OPERATIONS
        changes = np.array([trial[i] - value for trial in trials]) / _NUDGE
        scale = np.sqrt(np.mean(changes**2, axis=0)) + np.abs(value)
        typical = np.median(scale[np.isfinite(scale)]) if np.isfinite(scale).any() else 0
        budget = 4 * np.sqrt(terms) * format.roundoff * scale + format.smallest
        # A formula that cancels holds its error relative to typical outputs, not to this one.
        limit = 2 * budget + (terms**1.5 * format.roundoff + CHEAP) * (scale + typical)
        limit = limit + staging.epsilon * scale + format.smallest_normal
        outputs.append(
            Bounded(value, arithmetic, budget, np.where(scale > format.largest, np.inf, limit))
        )
    return outputs


def _wide(array: Array) -> Array:
    kind = array.dtype.kind
    return array.astype(np.int64 if kind in "iu" else bool if kind == "b" else np.float64)
