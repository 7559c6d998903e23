"""The noise of a sum or a product of many terms."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from workbench.numerics import calibration
from workbench.numerics.arrays import Array
from workbench.numerics.formats import FLOAT32, FP22
from workbench.programs.errors import EXACT, Error, Level, Model, within
from workbench.programs.graph import Node, spread_terms, term_shape
from workbench.programs.primitives import Products, Reduce
from workbench.programs.quantized import operand_noise
from workbench.programs.tensor_cores import cut_sums, has_float8_factors
from workbench.programs.values import Values, value_of

_NOTICEABLE = 2.0**-15  # like terms that can lose no more than this share are not looked for
_TILE_REACH = 7  # F(6,3) has tiles of 8
_TRANSFORM_RANGE = 256  # how far a transformed value can exceed those that it came from


class Terms:
    """What a sum's noise needs to know of its data, at any precision. Infinities count as zeros.

    For a Reduce, `xs` is its terms. For Products, it is their factors and maybe a start.
    """

    def __init__(self, node: Node, y: Array, xs: Sequence[Array]) -> None:
        self.node, self.has_infinity = node, not np.isfinite(y).all()
        self.xs = [np.nan_to_num(x, posinf=0, neginf=0) for x in xs] if self.has_infinity else xs
        self.sizes = [np.abs(x) for x in self.xs]
        self.total = value_of(node, self.xs) if self.has_infinity else y

    @cached_property
    def squares(self) -> Array:
        return value_of(self.node, [size * size for size in self.sizes])

    @cached_property
    def magnitudes(self) -> Array:
        return value_of(self.node, self.sizes)

    @cached_property
    def ordinary(self) -> Array:
        """A partial sum's mean square, in an ordinary order."""
        count, y = math.prod(term_shape(self.node)), self.total
        early = self.xs[0] * spread_terms(self.node, np.arange(count) < count // 2)
        halfway = value_of(self.node, [early, *self.xs[1:2]])
        return np.maximum(y * y / 3 + self.squares / 2, halfway**2 / 2)

    @cached_property
    def nonzero(self) -> Array:
        marks = [(each != 0).astype(np.float32) for each in self.sizes]
        return value_of(self.node, marks).astype(float)


def summed(
    of: Terms, y: Array, xs: Sequence[Array], errors: Sequence[Error], model: Model
) -> Error:
    node, finite, sizes, whole = of.node, of.xs, of.sizes, of.total
    is_products, errors = isinstance(node.op, Products), list(errors)
    format = model.operands if is_products and node.op.has_factors and not node.op.integer else None
    if format:
        errors[:2] = (model.narrowed(xs[i], errors[i], format) for i in (0, 1))
        errors[:2] = (model.flushed(xs[i], errors[i], format) for i in (0, 1))
    error = _carried(node, sizes, errors)
    if error:
        # Errors with one cause, such as a shared divisor, are as well aligned as their terms.
        alignment = np.fmax(whole * whole / of.squares, 1)
        error = Error(
            error.variance * alignment, np.where(error.bound < np.inf, error.bound, np.nan)
        )
    if format and error and not model.is_usual:
        # Every kernel rounds an operand alike, and on regular data that does not average out.
        narrow = [format.round(x, model.precision.rounding) for x in finite[:2]]
        known = np.abs(value_of(node, [*narrow, *finite[2:]]) - whole)
        known = np.where(np.isfinite(known), known, 0)
        error = Error(np.maximum(error.variance, known**2), np.maximum(error.bound, known))
    if not (is_products and node.op.integer):
        is_cut = has_float8_factors(node, model.precision)
        error = error + _own(of, _promoted(model, is_cut))
        if is_cut:
            factors = [format.round(x, saturate=True) if format else x for x in finite[:2]]
            error = error + cut_sums(node, factors, model.precision)
        if is_products and node.op.has_factors and (scaled := model.precision.scaled_operands):
            error = error + operand_noise(node, scaled, finite)
        algorithm = model.precision.algorithm
        if is_products and algorithm != "direct" and model.level is not Level.EXACT_SUMS:
            if algorithm == "Strassen":
                error = error + _strassen(node, xs, model)
            elif node.op.dilations:
                error = error + _winograd(node, whole, xs, model)
        error = model.staged(whole, error)
    if of.has_infinity:
        error = error.unless(np.isinf(y) & (error.bound < np.inf))
        for i in (0, 1) * is_products:  # zero times infinity
            marks: list[Array] = [np.isinf(x) * 1.0 for x in xs[:2]]
            marks[i] = ((errors[i].bound >= sizes[i]) & np.isfinite(xs[i])) * 1.0
            error = error + within(np.where(value_of(node, marks) > 0, np.nan, 0))
    return error


def _promoted(model: Model, is_cut: bool) -> Model:
    """What an accumulator of 22 bits loses is counted apart."""
    is_apart = is_cut and model.accumulator == FP22
    return (
        replace(model, precision=replace(model.precision, accumulator="float32"))
        if is_apart
        else model
    )


def _carried(node: Node, sizes: list[Array], errors: list[Error]) -> Error:
    total = errors[2] if len(errors) > 2 else EXACT
    for i, error in enumerate(errors[:2]):
        if error:
            variances, bounds = [size * size for size in sizes[:2]], sizes[:2]
            if i and errors[0]:
                variances[0], bounds[0] = (
                    variances[0] + errors[0].variance,
                    bounds[0] + errors[0].bound,
                )
            variances[i] = np.broadcast_to(error.variance, sizes[i].shape)
            bounds[i] = np.broadcast_to(error.bound, sizes[i].shape)
            total = total + Error(value_of(node, variances), value_of(node, bounds))
    return total


def _own(of: Terms, model: Model) -> Error:
    """Each addition rounds a partial sum. How large those get depends on the order."""
    node, y, format, level = of.node, of.total, model.accumulator, model.level
    if level is Level.EXACT_SUMS:
        return model.rounded(y, EXACT, format, model.ulps)
    count, roundoff = math.prod(term_shape(node)), format.epsilon * model.ulps
    size, squares, magnitudes, ordinary = np.abs(y), of.squares, of.magnitudes, of.ordinary
    peak = (magnitudes + size) / 2  # all the terms of one sign may come first
    if isinstance(node.op, Reduce):  # a term cannot lose more than itself
        terms, ordinary_terms = (
            value_of(node, [np.fmin(of.sizes[0] / (roundoff * partial), of.sizes[0] > 0)])
            for partial in (magnitudes, np.sqrt(ordinary))
        )
    else:
        terms = ordinary_terms = of.nonzero
    partials = ordinary_terms * ordinary
    if level is Level.WORST:
        partials = np.maximum(partials, terms * peak**2 / 2)
    variance = roundoff**2 / 3 * (y * y if level is Level.LEANING else partials + squares)
    error = Error(
        variance + terms * format.smallest**2, terms * (roundoff * magnitudes + format.smallest)
    )
    if model.is_usual:
        return error

    lean = terms * roundoff * np.where(size > 0, y * y / magnitudes, 0)
    if isinstance(node.op, Reduce) and count * roundoff > _NOTICEABLE:
        lean = np.fmin(lean, 4 * _alike(node, of.xs[0], format.ulp(magnitudes) * 2 * model.ulps))
    if level is Level.WORST:  # sorted neighbours round alike once they differ by less than an ulp
        lean = np.hypot(lean, np.fmin(terms * roundoff, 1) ** 2 * peak / 16)
    error = error + Error((calibration.LIKE_TERMS * lean) ** 2, EXACT.bound)
    # A product or a partial sum may be flushed, which loses no more than the terms come to.
    narrowest = max(format.smallest_normal, model.intermediates.smallest_normal)
    error = error + within(np.fmin(np.sqrt(terms) * narrowest, magnitudes))
    if getattr(node.op, "running", False):
        error = error + within(roundoff * np.sqrt(count * squares))
    if model.staging and model.staging != format and level is not Level.LEANING:
        totals = np.clip(terms - 1, 0, calibration.STORED_TOTALS)
        stores = model.staging.epsilon * model.ulps
        variance = stores**2 / 3 * (totals * ordinary + squares * (terms > 1))
        error = error + Error(variance, (totals + 1) * stores * magnitudes)
    # The parts of a mean are far larger than the mean, so storing them must be declared.
    spills = model.staging and (model.may_spill or not getattr(node.op, "running", False))
    largest = min(format.largest, model.intermediates.largest if spills else np.inf)
    fits = peak + np.fmin(calibration.SIGMAS * np.sqrt(error.variance), peak) <= largest
    return error if fits.all() else Error(error.variance, np.where(fits, error.bound, np.nan))


def _alike(node: Node, terms: Array, ulp: Array) -> Array:
    """What the terms lose together, if they fall in the same place between multiples of an ulp.

    A kernel may scale its terms first, so other steps near that ulp are tried too.
    """

    def at(step: Array) -> Array:
        angles = (2 * np.pi * np.modf(terms / step)[0]).astype(np.float32)
        parts = (value_of(node, [wave(angles) * (terms != 0)]) for wave in (np.cos, np.sin))
        return np.hypot(*parts) * step / (2 * np.pi)

    return np.max([at(ulp * factor) for factor in (1, 0.71, 1.37)], axis=0)


def _winograd(node: Node, y: Array, xs: Sequence[Array], model: Model) -> Error:
    """A tile mixes its neighbours in, so an element's own terms bound nothing: |x| is theirs."""
    from scipy.ndimage import maximum_filter

    rank = len(node.op.dilations)

    def nearby(values: Array) -> Array:
        box = [
            *[1] * (y.ndim - rank),
            *(2 * _TILE_REACH * dilation + 1 for dilation in node.op.dilations),
        ]
        return maximum_filter(np.nan_to_num(np.abs(values), nan=1e60, posinf=1e60), box)

    weights, x = np.nan_to_num(np.abs(xs[0]), nan=1e60, posinf=1e60), nearby(xs[1])
    # Errors of like terms add up instead of cancelling.
    scale = np.maximum(np.sqrt(value_of(node, [weights * weights, x * x])), nearby(y) / 2)
    stores, sums = model.intermediates, model.accumulator
    # A channel whose weights are all zero adds nothing to a sum, so nothing is rounded for it.
    channels = weights.reshape(*weights.shape[:2], -1).any(2).sum(1).max()
    roundoff = max(stores.roundoff, FLOAT32.roundoff) + sums.roundoff * channels**0.5 / 2
    bound = calibration.WINOGRAD_GROWTH[model.precision.algorithm] * roundoff * scale
    variance = (bound / calibration.SIGMAS) ** 2
    if model.level is Level.LEANING:  # every tile has the same rounded weights
        terms = value_of(node, [(weights != 0) * 1.0, np.ones(x.shape)])
        variance = variance / np.maximum(terms, 1)
    peak = np.maximum(scale, x.max(-1 - rank, keepdims=True)[tuple(map(slice, y.shape))])
    fits = model.is_usual | (peak * _TRANSFORM_RANGE < min(stores.largest, sums.largest))
    return Error(variance, np.where(fits, bound, np.nan))


def _strassen(node: Node, xs: Sequence[Array], model: Model) -> Error:
    """Blocks are added before they are multiplied, so any row and column may reach any element."""
    a, b = (np.nan_to_num(x * x, nan=np.inf, posinf=np.inf) for x in xs[:2])
    row, column = (
        value_of(node, pair).max() for pair in ([a, np.ones(b.shape)], [np.ones(a.shape), b])
    )
    roundoff = max(model.intermediates.roundoff, model.accumulator.roundoff)
    scale = np.sqrt(row * column * math.prod(term_shape(node)))
    bound = np.full(node.shape, calibration.STRASSEN_GROWTH * roundoff * scale)
    return Error((bound / calibration.SIGMAS) ** 2, np.where(bound < np.inf, bound, np.nan))


def multiplied(node: Node, y: Array, x: Array, error: Error, model: Model) -> Error:
    """Relative errors add up. In another order, the factors above 1 may all come first, or those below."""
    axes, size = tuple(node.op.axes), np.abs(x)
    format = model.staging or model.arithmetic
    roundings = within(format.epsilon * model.ulps * (size != 1))
    shares = np.where(error.bound == 0, 0, error.bound / size) + roundings.bound
    relative = within(shares)
    bound = np.abs(y) * np.expm1(relative.bound.sum(axes, keepdims=True))
    own = Error(y * y * relative.variance.sum(axes, keepdims=True), bound)
    most, least = (side(size, 1).prod(axes, keepdims=True) for side in (np.maximum, np.minimum))
    floor = format.smallest if model.is_usual else format.smallest_normal
    lost = np.where(least < 2 * format.smallest_normal, 2 * floor * most, 0)
    is_open = (2 * most > format.largest) & (not model.is_usual)
    own = own + Error(lost * lost, np.where(is_open, np.nan, lost))
    return own.unless(np.isinf(y) & (least > 2 * format.smallest_normal))


def reach(node: Node, values: Values) -> Array:
    """How large a sum's accumulator may get, if all the terms of one sign come first."""
    return (value_of(node, [np.abs(values[x]) for x in node.operands]) + np.abs(values[node])) / 2
