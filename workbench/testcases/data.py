"""The named generators behind `data=`."""

from collections.abc import Callable

import numpy as np
from numpy.random import Generator

from workbench.layers.domain import Domain
from workbench.numerics.arrays import Array, Shape

Draw = Callable[[Generator, Shape], Array]

_SPAN = 1.2
_INTEGER_SPAN = 10_000
# 1e-6 is subnormal in float16, and 1e-39 in float32 and bfloat16.
_SPECIALS = (0.0, -0.0, 1e-6, -1e-6, 1e-39, -1e-39, np.inf, -np.inf, np.nan)


def _uniform(rng: Generator, shape: Shape) -> Array:
    values = rng.uniform(-_SPAN, _SPAN, shape)
    return np.where(np.abs(values) < 1e-4, 0, values)  # as ncnn does, to avoid float16 subnormals


def _large(rng: Generator, shape: Shape) -> Array:
    return rng.choice((-1, 1), shape) * 10 ** rng.uniform(0, 3, shape)


def _ties(rng: Generator, shape: Shape) -> Array:
    """Whole and half numbers, and values halfway between two float16 or two bfloat16 numbers."""
    halves = rng.integers(-8, 9, shape) / 2
    between = 1 + (2 * rng.integers(0, 64, shape) + 1) * rng.choice((2.0**-11, 2.0**-8), shape)
    return np.where(rng.random(shape) < 0.75, halves, np.copysign(between, halves))


def _sprinkled(rng: Generator, values: Array, specials: Array) -> Array:
    # Few enough that most sums stay finite.
    count = min(len(specials) * (1 + values.size // 4096), values.size)
    values.flat[rng.choice(values.size, count, replace=False)] = np.resize(specials, count)
    return values


GENERATORS: dict[str, Draw] = {
    "uniform": _uniform,
    "normal": lambda rng, shape: rng.standard_normal(shape),
    "positive": lambda rng, shape: rng.uniform(0.01, _SPAN, shape),
    "large": _large,
    "offset": lambda rng, shape: 1000 + rng.uniform(-4, 4, shape),
    "constant": lambda rng, shape: np.full(shape, rng.uniform(0.1, _SPAN)),
    "sparse": lambda rng, shape: _uniform(rng, shape) * (rng.random(shape) < 0.1) + 0.0,
    "ties": _ties,
    "ramp": lambda rng, shape: np.linspace(-_SPAN, _SPAN, int(np.prod(shape))).reshape(shape),
    "special": lambda rng, shape: _sprinkled(rng, _uniform(rng, shape), np.array(_SPECIALS)),
}
# These keep their character only if the weights share it. With the others, weights are uniform.
SHARED_WITH_WEIGHTS = ("positive", "constant")


def generate(name: str, rng: Generator, shape: Shape, dtype: str, domain: Domain) -> Array:
    if dtype == "bool":
        return GENERATORS[name](rng, shape) > 0
    if np.dtype(dtype).kind not in "iu":
        return domain.fit(GENERATORS[name](rng, shape)).astype(dtype)
    info = np.iinfo(dtype)
    span = min(info.max, _INTEGER_SPAN)
    if name == "large":
        values = rng.integers(info.min, info.max, shape, endpoint=True).astype(np.float64)
    elif name == "special":
        extremes = np.array([0, 1, -1, info.min, info.max, info.min + 1])
        values = _sprinkled(rng, _uniform(rng, shape) * span / _SPAN, extremes)
    elif name == "offset":
        values = span - rng.uniform(0, 8, shape)
    else:
        values = GENERATORS[name](rng, shape) * (2 if name == "ties" else span / _SPAN)
    high = min(domain.high, info.bits - 1 if domain.below_width else info.max)
    within = Domain(max(domain.low, info.min), high, np.ceil(domain.gap))
    return np.rint(within.fit(np.rint(values))).astype(dtype)
