"""Mutants: the program with one likely slip in it. They choose the data, and name a fault's cause."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np

from workbench.numerics.arrays import Array
from workbench.numerics.formats import BFLOAT16, FLOAT16, FLOAT32, Format
from workbench.numerics.precision import Precision
from workbench.programs.graph import Node, Program, is_sum, maximum_in, spread_terms, term_shape
from workbench.programs.index_slips import (
    HIDES,
    finite_masks,
    moved_masks,
    other_corners,
    other_heads,
    overruns,
)
from workbench.programs.mutant import Mutant, ranged
from workbench.programs.primitives import (
    Add,
    Constant,
    Function,
    Input,
    Move,
    Multiply,
    Products,
    Quantize,
    Reduce,
    Via,
)
from workbench.programs.values import Values, value_of

SLIGHT = 0.02  # the error of scale that a check should see
_NEUTRAL = {"sum": 0.0, "max": -np.inf, "min": np.inf, "prod": 1.0}
_TILES = (2, 4, 8, 16, 32, 64, 128, 256)
_EXP_OVERFLOWS = 89
_DEEPEST = 24  # operations before a sum, through which padding is followed
_LOOKALIKES: dict[str, dict[str, Callable[[Array], Array]]] = {
    "exp": {"exp2": np.exp2},
    "log": {"log2": np.log2},
    "sin": {"minus sin": lambda x: -np.sin(x), "cos": np.cos},
    "sigmoid": {
        "GELU's normal distribution": lambda x: (1 + np.vectorize(math.erf)(x / 2**0.5)) / 2
    },
    "erf": {"sigmoid(1.702 x)": lambda x: 1 / (1 + np.exp(-1.702 * x))},
}
ZEROS = "the output is all zeros"
_OUTPUT = "the output"
_LOOP = "Check the bounds and the start of the loop over it."


def mutants(program: Program) -> list[Mutant]:
    """Those that a check tries to be able to see, from the outputs back."""
    if "mutants" not in program.known:
        program.known["mutants"] = _listed(program)
    return program.known["mutants"]


def _listed(program: Program) -> list[Mutant]:
    found = [_scaled(node, _OUTPUT) for node in dict.fromkeys(program.outputs)]
    found += [
        Mutant(node, None, ZEROS, lambda values: np.zeros(())) for node in program.outputs[:1]
    ]
    for node in reversed(program.typical):
        found += _of(node, program)
    return found + [_coarser(each) for each in found if each.kind == "scale"]


def suspects(program: Program) -> Iterator[Mutant]:
    """Those and their variants, to fit to an error."""
    yield from (each for each in mutants(program) if each.kind)
    first, *others = (_scaled(node, _OUTPUT) for node in dict.fromkeys(program.outputs))
    yield from [replace(first, also=tuple(others))] * bool(others)
    yield from map(_offset, dict.fromkeys(program.outputs))
    yield from other_heads(program)
    for node in program.typical:
        yield from other_corners(node)
        if isinstance(node.op, Reduce | Products):
            shape = term_shape(node)
            for axis, length in enumerate(shape):
                index = np.indices(shape)[axis]
                counts = {1, 2, 3, *(length % tile for tile in _TILES)} & {*range(1, length)}
                yield from (without(node, index >= length - count) for count in sorted(counts))
                yield from (without(node, index == 0) for _ in range(length > 1 and len(shape) > 1))
            if is_sum(node) and node not in program.outputs:
                slip = f"the sum at {node.where} is left out"
                yield Mutant(node, "term", slip, lambda values: np.zeros(()), _LOOP)
            yield from overruns(node, {-shape[-1] % tile for tile in _TILES} | {1})
        elif isinstance(node.op, Function) and len(node.operands) == 1 and node.op.ulps:
            lookalikes: dict[str, Any] = {
                "nothing": np.positive,
                **_LOOKALIKES.get(node.op.name, {}),
            }
            yield from (_mistaken(node, *each) for each in lookalikes.items())
            yield from _outside_the_root(node)
        elif isinstance(node.op, Input):
            for axis in (axis for axis, length in enumerate(node.shape) if length > 1):
                yield from (_shifted(node, axis, step) for step in (1, -1))


def _of(node: Node, program: Program) -> Iterator[Mutant]:
    first, last = (*node.operands, node)[0], (node, *node.operands)[-1]
    if found := list(moved_masks(node)):
        yield from (*found, *finite_masks(node))
        return
    match node.op:
        case Input() if node.size > 1:
            yield _shifted(node, int(np.flatnonzero(np.array(node.shape) > 1)[-1]), 1)
        case Quantize(format):
            slip = f"a block of zeros is divided by its scale of zero at {node.where}"
            yield Mutant(node, "formula", slip, lambda v: v[node] + 0 / format.steps(v[first]))
        case Reduce() | Products():
            yield from _of_terms(node, program)
        case Add(-1) if top := maximum_in(last):
            yield Mutant(
                top,
                "formula",
                f"the maximum is not subtracted at {node.where}",
                lambda values: np.zeros(()),
                "exp overflows from 88.7 in float32, and from 11.1 in float16." * has_exp(program),
                is_rough=True,
            )
        case Add(-1) if last.size < node.size and last.operands:
            slip = f"nothing is subtracted at {node.where}"
            yield Mutant(node, "formula", slip, lambda values: values[first])
        case Add() if (term := _parameter(node)) and np.any(getattr(term.op, "value", True)):
            yield (gone := missing(node, term))
            if gone.kind == "formula":  # a wrong eps shows only where eps outweighs the rest
                yield Mutant(node, None, "twice", lambda v: 2 * v[node] - gone.change(v))
        case Multiply() if first is last:
            yield _overflowing(node)
            root = first.operands[0] if isinstance(first.op, Via) else first
            if isinstance(root.op, Add) and root.operands[1].size < root.size:
                yield _in_one_pass(node, root.operands[0])
        case Multiply() if _parameter(node) and node not in program.outputs:
            slip = f"the constant factor at {node.where} is zero"
            yield Mutant(node, "formula", slip, lambda values: np.zeros(()))
            yield _scaled(node, f"the product at {node.where}")
        case Function("maximum" | "minimum") if isinstance(last.op, Constant) and not last.shape:
            if abs(last.op.value) >= FLOAT32.largest:
                return
            slip = f"the clamp to {float(last.op.value):.4g} at {node.where} is missing"
            yield Mutant(node, "formula", slip, lambda values: values[first])
            yield Mutant(node, None, "another clamp", partial(_only_within, node, -8, 8))
        case Function("guard"):
            slip = f"the guard at {node.where} is missing"
            advice = "A row in which every key is masked must give zeros." * has_exp(program)
            yield Mutant(node, "formula", slip, lambda v: v[first], advice, is_rough=True)
        case Function(name) if name not in ("select", "negative", "abs", "division"):
            if name in ("sin", "cos") and first in program.wide and first.operands:
                yield from (_in_16_bits(first, format) for format in (BFLOAT16, FLOAT16))
            for low, high in ((-8, 8), (-np.inf, _EXP_OVERFLOWS), (-_EXP_OVERFLOWS, np.inf)):
                edge = f"beyond ±{high}" if low == -high else f"past {min(low, high, key=abs)}"
                slip = f"{name} at {node.where} is wrong {edge}"
                yield Mutant(node, None, slip, partial(_only_within, node, low, high))
            if not node.op.ulps:
                slip = f"{name} at {node.where} takes the wrong side of an edge"
                yield Mutant(node, None, slip, partial(_other_side, node))


def _of_terms(node: Node, program: Program) -> Iterator[Mutant]:
    count, x = math.prod(term_shape(node)), node.operands[0]
    what = f"{_called(node)} at {node.where}"
    for term in sorted({0, count // 2, count - 1}) if count > 1 else ():
        yield without(node, np.arange(count) == term)
    if len(node.operands) > 2:
        yield missing(node, node.operands[2])
    if is_sum(node) and node not in program.outputs:
        yield _scaled(node, what)
    if isinstance(node.op, Products):
        if is_sum(node) and node.op.has_factors:
            slip = f"{what} has float16 operands"
            yield Mutant(node, None, slip, partial(_with_operands, node, FLOAT16), applies=_is_wide)
    elif node.op.how == "sum":
        if np.any(_as_padding(x, node, defaultdict(partial(np.ones, ())))):
            yield Mutant(
                node,
                "term",
                f"{what} counts padding",
                lambda values: values[node] + _as_padding(x, node, values),
                "Mask the elements past the end: an input of zero does not give a term of zero.",
                lambda count: f"{what} counts {count:.0f} element(s) of padding",
                is_likely=lambda count: count > 0 and _is_whole(count),
            )
            # Where one element of padding cannot be seen, much of it still can.
            yield Mutant(node, None, "", lambda v: v[node] + count / 8 * _as_padding(x, node, v))
        yield _overflowing(node)
    elif node.op.how != "prod":
        pick, start = (np.maximum, "−∞") if node.op.how == "max" else (np.minimum, "+∞")
        advice = f"Start it from {start}, and pad with that too."
        slip = f"{what} starts from zero, or another finite number"
        yield Mutant(node, "formula", slip, lambda values: pick(values[node], 0), advice)
        stand_in = HIDES if node.op.how == "max" else -HIDES
        slip = f"{what} starts from a finite number, such as {stand_in:,.0f}"
        yield Mutant(
            node, "formula", slip, lambda v: pick(v[node], stand_in), advice, is_rough=True
        )
        if node.size > 1:
            slip = f"{what} is taken over the whole tensor"
            yield Mutant(node, "formula", slip, lambda v: pick.reduce(v[node], axis=None))


def fate(node: Node, terms: Array, what: str) -> str:
    """Such as `the term at k=7 is dropped from the sum at ...`."""
    shape = term_shape(node)
    places = np.argwhere(terms.reshape(shape))
    ranges = zip(node.op.axes.values(), places.min(0), places.max(0), shape, strict=True)
    parts = [
        f"{name}={low}" if low == high else f"{name}={low} to {high}"
        for name, low, high, length in ranges
        if high - low + 1 < length
    ]
    subject = f"the term at {', '.join(parts)} is"
    if any(" to " in part for part in parts):
        subject = f"the terms at {', '.join(parts)} are"
    return f"{subject} {what} {_called(node)} at {node.where}"


def without(node: Node, terms: Array) -> Mutant:
    """The node without the terms that this mask marks."""
    neutral = _NEUTRAL[getattr(node.op, "how", "sum")]

    def change(values: Values) -> Array:
        x, *others = (values[each] for each in node.operands)
        return value_of(node, [np.where(spread_terms(node, terms), neutral, x), *others])

    def says(amount: float) -> str:
        how = {1: "dropped from", -1: "counted twice in"}.get(round(amount))
        return fate(node, terms, how or f"multiplied by {1 - round(amount)} in")

    amounts = says if neutral == 0 else None
    return Mutant(node, "term", says(1), change, _LOOP, amounts, drops=True, is_likely=_is_whole)


def _overflowing(node: Node) -> Mutant:
    def applies(precision: Precision) -> bool:
        return "float16" not in (precision.accumulator, precision.intermediates)

    return Mutant(node, None, "float16", lambda v: ranged(v[node], FLOAT16), applies=applies)


def _is_whole(amount: float) -> bool:
    return round(amount) != 0 and abs(amount / round(amount) - 1) < 0.1


def _is_wide(precision: Precision) -> bool:
    return "float16" not in (precision.storage, precision.operands)


def _called(node: Node) -> str:
    names = {"max": "the maximum", "min": "the minimum", "prod": "the product"}
    return names.get(getattr(node.op, "how", ""), "the sum")


def _coarser(slight: Mutant) -> Mutant:
    """Where a slight error of scale cannot be seen, a large one still can."""
    return Mutant(slight.node, None, "a gain", lambda v: v[slight.node] * (1 + 10 * SLIGHT))


def _scaled(node: Node, what: str) -> Mutant:
    def says(amount: float) -> str:
        gain = 1 + amount * SLIGHT
        digits = max(4, 2 - math.floor(math.log10(abs(gain - 1) or 1)))
        return f"{f'for {what}, ' * (what != _OUTPUT)}actual ÷ expected is {gain:.{digits}g} throughout"

    advice = "Check the constants, the divisor and any quantisation scale."
    slip = f"{what} is {SLIGHT:.0%} too large"
    return Mutant(
        node,
        "scale",
        slip,
        lambda values: values[node] * (1 + SLIGHT),
        advice,
        says,
        is_likely=lambda amount: abs(1 + amount * SLIGHT) > 1e-6,
    )


def _offset(node: Node) -> Mutant:
    def says(amount: float) -> str:
        return f"every element is off by {amount:.3g}"

    return Mutant(
        node, "formula", says(1), lambda values: values[node] + 1, "Check the constants.", says
    )


def missing(node: Node, term: Node) -> Mutant:
    """An operand that is only added: a bias, or a constant such as eps."""
    source = _source(term).op
    is_constant = isinstance(source, Constant) and not source.name and np.ptp(source.value) == 0
    number = float(source.value.flat[0]) if is_constant else 0.0
    name = f"the constant {number:.4g}" if is_constant else "the bias"
    name += f" ({source.name})" if isinstance(source, Input | Constant) and source.name else ""

    def change(values: Values) -> Array:
        return value_of(
            node, [np.zeros(x.shape) if x is term else values[x] for x in node.operands]
        )

    def says(amount: float) -> str:
        slips = {1.0: "is missing", -1.0: "is added twice", 2.0: "has the wrong sign"}
        other = f"is {number * (1 - amount):.2g}" if is_constant else f"is × {1 - amount:.3g}"
        return f"{name} {slips.get(round(amount * 32) / 32, other)} at {node.where}"

    return Mutant(
        node,
        "formula" if is_constant else "term",
        says(1),
        change,
        says=says,
        is_likely=lambda amount: 0 < abs(amount) < 200,
    )


def _shifted(node: Node, axis: int, step: int) -> Mutant:
    when = "early" if step > 0 else "late"
    slip = f"{node.op.name} is read one place too {when} along {node.op.axes[axis]}"
    return Mutant(node, "layout", slip, lambda v: np.roll(v[node], step, axis), "Check the index.")


def _in_one_pass(node: Node, x: Node) -> Mutant:
    """For the squares of `x` less its mean. Each loses at least one rounding of x²."""
    return Mutant(
        node,
        "formula",
        f"the variance at {node.where} is found in one pass",
        lambda v: np.maximum(v[node] - FLOAT32.ulp(v[x] ** 2), 0),
        "E[x²] − E[x]² cancels where the mean is large. Subtract the mean first.",
        is_rough=True,
    )


def _mistaken(node: Node, name: str, function: Callable[[Array], Array]) -> Mutant:
    slip = f"{name} is done in place of {node.op.name} at {node.where}"
    return Mutant(node, "formula", slip, lambda values: function(values[node.operands[0]]))


def _outside_the_root(node: Node) -> Iterator[Mutant]:
    power, total = {"sqrt": 1, "rsqrt": -1}.get(node.op.name), node.operands[0]
    if power and isinstance(total.op, Add) and (eps := _parameter(total)):
        slip = f"eps is added after the square root at {node.where}, and not under it"
        yield Mutant(
            node, "formula", slip, lambda v: ((v[total] - v[eps]) ** 0.5 + v[eps]) ** power
        )


def _in_16_bits(angles: Node, format: Format) -> Mutant:
    return Mutant(
        angles,
        "rounding",
        f"the angles at {angles.where} are worked out in 16 bits, such as {format.name}",
        lambda values: format.round(values[angles]).astype(float),
        "Keep positions and angles in float32.",
        is_rough=True,
        within=4,
    )


def _as_padding(x: Node, total: Node, values: Values) -> Any:
    """What a term would be, had its input been zero."""

    @cache
    def padding(x: Node, depth: int) -> Any:
        shape = (1,) * (len(total.shape) - len(x.shape)) + x.shape
        if all(shape[axis] == 1 for axis in total.op.axes):  # the same for every term, as a mean is
            return values[x]
        if not isinstance(x.op, Add | Multiply | Function | Via) or depth > _DEEPEST:
            return np.zeros(())
        operands = x.operands[: 1 if isinstance(x.op, Via) else None]
        return value_of(x, [padding(each, depth + 1) for each in operands])

    with np.errstate(all="ignore"):
        return padding(x, 0)


def _source(node: Node) -> Node:
    return _source(node.operands[0]) if isinstance(node.op, Move) else node


def _parameter(node: Node) -> Node | None:
    """The operand that is a constant, or else the last one if it comes straight from an input."""
    constants = [x for x in node.operands if isinstance(_source(x).op, Constant)]
    is_input = isinstance(node.op, Add) and isinstance(_source(node.operands[1]).op, Input)
    is_shared = is_input and node.operands[1].size < node.size
    return constants[0] if constants else node.operands[1] if is_shared else None


def has_exp(program: Program) -> bool:
    names = {getattr(node.op, "name", "") for node in program.live if node.operands}
    return not names.isdisjoint(
        ("exp", "exp2", "expm1", "sigmoid", "tanh", "softplus", "sinh", "cosh")
    )


def _only_within(node: Node, low: float, high: float, values: Values) -> Array:
    x = values[node.operands[0]]
    return np.where(np.isfinite(x) & ((x < low) | (x > high)), np.nan, values[node])


def _other_side(node: Node, values: Values) -> Array:
    x, *others = (values[each] for each in node.operands)
    low, high = (value_of(node, [np.nextafter(x, end), *others]) for end in (-np.inf, np.inf))
    return low + high - values[node]


def _with_operands(node: Node, format: Format, values: Values) -> Array:
    a, b, *start = (values[each] for each in node.operands)
    return value_of(node, [format.round(a).astype(float), format.round(b).astype(float), *start])
