"""Probes: data on which one of a program's sums cannot round, so that each of its terms shows.

A probe presents some of the terms, and leaves the rest at a value that adds nothing. They are found by
following the sum's operand back to an input, so no layer says anything about them.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.random import Generator

from workbench.numerics.arrays import Array, Shape
from workbench.programs.graph import (
    Node,
    Program,
    ancestors,
    as_matrices,
    spread_terms,
    term_rows,
    term_shape,
)
from workbench.programs.primitives import (
    ANNOTATIONS,
    Constant,
    Input,
    Move,
    Multiply,
    Opaque,
    Products,
    Reduce,
)
from workbench.programs.values import outputs_of
from workbench.testcases.case import Case
from workbench.verdict.probe_values import USUAL, ProbeValues, for_term
from workbench.verdict.recipes import only_added

_DEEPEST = 12  # operations
_MOST_DOUBLINGS = 7  # float8 still holds that
_MOST_EDGES = 16
_ROWS = 64  # that get values of their own


@dataclass(frozen=True, eq=False)
class _Source:
    """For each element of an input or a weight: its term, or −1, and the row whose sum it is in."""

    key: int | str
    terms: Array
    rows: Array
    through: tuple[str, ...]  # what it passes on the way to the sum, other than moves


@dataclass(frozen=True, eq=False)
class Probes:
    node: Node
    source: _Source
    kind: str
    values: ProbeValues
    partner: int | str | None = None  # the other factor of products
    bias: int | str | None = None  # it counts as one more term, after the others
    live: Array | None = None  # for some of the sums, the terms that no mask hides

    @property
    def count(self) -> int:
        return math.prod(term_shape(self.node)) + (self.bias is not None)

    @cached_property
    def edges(self) -> Array:
        """The terms at which a mask begins or ends."""
        return np.flatnonzero(np.diff(self.live).any(0) if self.live is not None else []) + 1

    @property
    def first(self) -> int:
        """A term that has an effect."""
        return 0 if self.live is None else int(self.live.sum(0).argmax())

    @cached_property
    def rows(self) -> int:
        return int(self.source.rows.max()) + 1

    @property
    def is_paired(self) -> bool:
        """Each present value has its negative among the others, which leaves a mean of zero."""
        present = self.values.present
        return self.kind == "sum" and all(-each in present for each in present)

    @property
    def may_cancel(self) -> bool:
        """Its terms are a few values of both signs, so two wrong ones may add up to nothing."""
        return self.kind == "products" or (self.kind == "sum" and not self.source.through)

    def case(self, base: Case, terms: Array, width: int, variant: int) -> Case:
        """More than `width` terms are dealt to the rows. An odd variant negates the one before it."""
        rng, source, arrays = np.random.default_rng(variant // 2), self.source, base.feeds
        width, present = min(width, len(terms)), self.values.present
        places = np.full(self.count + 1, -1, np.int32)
        places[terms] = np.arange(len(terms))
        elements = np.flatnonzero((places >= 0)[source.terms])
        hand, slot = np.divmod(places[source.terms.flat[elements]], width)
        rows = source.rows.flat[elements]
        is_present = hand == rows % -(-len(terms) // width)
        elements, slot, rows = elements[is_present], slot[is_present], rows[is_present]
        # A power of two that keeps sums near 1, where no activation is flat.
        unit = (-1) ** variant * 2.0 ** -(width.bit_length() // 2)
        if self.is_paired:
            pair, side = np.divmod(rng.permutation(width)[slot], 2)
            values = rng.choice(present, (min(self.rows, _ROWS), width))[rows % _ROWS, pair]
            values = values * (1 - 2 * side)
        else:
            values = rng.choice(present, len(elements)) * (unit if self.kind == "products" else 1)
        for key, value in {**self.values.others, source.key: self.values.absent}.items():
            arrays[key] = np.full(arrays[key].shape, value, arrays[key].dtype)
        if isinstance(source.key, int):
            values = base.domain(source.key).fit(values)
        arrays[source.key].flat[elements] = values
        if self.partner is not None:
            arrays[self.partner] = rng.integers(0, 2, arrays[self.partner].shape, np.int8) * 2 - 1
        if self.bias is not None and places[self.count - 1] >= 0:
            arrays[self.bias] = _distinct(rng, arrays[self.bias].shape) * unit
        made = {key: x.astype(base.feeds[key].dtype, copy=False) for key, x in arrays.items()}
        inputs = [made.pop(i) for i in range(len(base.inputs))]
        return base.holding(inputs, made)  # type: ignore[arg-type]


def probes_of(node: Node, program: Program, case: Case) -> Iterator[Probes]:
    """There are none if the terms do not lead back to a float input."""
    make = _of_products if isinstance(node.op, Products) else _of_reduction
    for probes in make(node, spread_terms(node, np.arange(math.prod(term_shape(node)))), case):
        offsets = dict.fromkeys(filter(case.varies, only_added(program) - {probes.source.key}), 0)
        others = {**offsets, **probes.values.others}
        yield replace(probes, values=replace(probes.values, others=others))


def _of_products(node: Node, terms: Array, case: Case) -> Iterator[Probes]:
    found = list(_sources(node.operands[0], terms, np.zeros((), int)))
    if node.op.function is as_matrices:
        found += _sources(node.operands[1], terms.reshape(-1, 1), np.zeros((), int))
    source = _nearest((each for each in found if set(each.through) <= {"products"}), case)
    if source is None:
        return
    keys = [_moved_input(x) for x in node.operands]
    keys = [key if key is not None and case.varies(key) else None for key in keys]
    partner = next((key for key in keys[:2] if key not in (None, source.key)), None)
    gain, live = 1.0, None
    if keys[:2] == [None, source.key]:  # small factors, as attention's are, could be flushed
        live = _live(node, factors := _terms_on(node, case))
        gain = 2 ** np.clip(np.floor(-np.log2(np.abs(factors).mean())), 0, _MOST_DOUBLINGS)
    values = ProbeValues(0, (-gain, gain))
    bias = keys[2] if len(keys) > 2 else None
    yield Probes(node, source, "products", values, partner, bias, live)


def _of_reduction(node: Node, terms: Array, case: Case) -> Iterator[Probes]:
    term, how = node.operands[0], node.op.how
    found = list(_sources(term, terms, np.arange(node.size).reshape(node.shape)))
    if source := _nearest((each for each in found if "products" not in each.through), case):
        kind = "exp" if how == "sum" and "exp" in source.through else how
        if how == "sum" and source.through:
            values = for_term(term, source.key, case, USUAL[kind])
            yield Probes(node, source, kind, values, live=_live(node, _terms_on(node, case)))
        else:
            yield Probes(node, source, kind, USUAL[kind])
    scored = (each for each in found if how == "sum" and {"exp", "products"} <= set(each.through))
    if (source := _nearest(scored, case)) and (keys := _for_keys(term, source.key, case)):
        yield Probes(node, source, "keys", keys, live=_live(node, _terms_on(node, case)))


def _for_keys(term: Node, source: int | str, case: Case) -> ProbeValues | None:
    """In attention, a small key takes part, and one that points away from all queries does not."""
    for scores in (each for each in ancestors([term]) if isinstance(each.op, Products)):
        keys = list(map(_moved_input, scores.operands[:2]))
        others = [key for key in keys if key is not None and key != source and case.varies(key)]
        if source in keys and others:
            level = 2.0 ** -(math.prod(term_shape(scores)).bit_length() // 2)
            return ProbeValues(USUAL["exp"].absent, (-0.25, 0.25), {others[0]: level})
    return None


def _terms_on(node: Node, case: Case) -> Array:
    return outputs_of(Program(node.operands[:1]), case.feeds)[0]


def _live(node: Node, terms: Array) -> Array | None:
    """What a mask leaves of each sum: of them all if they differ little, or else of the last."""
    live = term_rows(node, terms != 0)
    few = (rows for rows in (live, live[-1:]) if 0 < np.diff(rows).any(0).sum() <= _MOST_EDGES)
    return next(few, None)


def _nearest(sources: Iterable[_Source], case: Case) -> _Source | None:
    free = (each for each in sources if case.varies(each.key))
    return min(free, key=lambda each: len(each.through), default=None)


def _moved_input(node: Node) -> int | str | None:
    """The input that this is, once it has been moved and perhaps scaled."""
    while isinstance(node.op, Move | Multiply) or _divides_by_a_constant(node):
        has_scale_first = isinstance(node.op, Multiply) and isinstance(
            node.operands[0].op, Constant
        )
        node = node.operands[1 if has_scale_first else 0]
    return node.op.key if isinstance(node.op, Input) else None


def _divides_by_a_constant(node: Node) -> bool:
    return getattr(node.op, "name", "") == "division" and isinstance(node.operands[1].op, Constant)


def _sources(node: Node, terms: Array, rows: Array, *through: str) -> Iterator[_Source]:
    """`terms` and `rows` label elements of the node, or of something that it is broadcast to."""
    terms, rows = np.broadcast_arrays(terms, rows, np.broadcast_to(0, node.shape))[:2]
    corner = (0,) * (terms.ndim - len(node.shape)) + tuple(map(slice, node.shape))
    # It is shared by the terms, as a mean is; or too far from the sum to set them.
    if (terms != terms[corner]).any() or len(through) > _DEEPEST:
        return
    rows = rows[corner] * (rows == rows[corner]).all()
    terms = terms[corner]
    match node.op:
        case Input(key):
            yield _Source(key, terms, rows, through)
        case Move(rearrange):
            for x in node.operands:
                numbers = np.arange(1, x.size + 1).reshape(x.shape)
                origins = rearrange(
                    *(numbers if y is x else np.zeros(y.shape, int) for y in node.operands)
                )
                labels = np.full((2, x.size + 1), [[-1], [0]])
                labels[:, origins.ravel()] = terms.ravel(), rows.ravel()
                yield from _sources(x, *labels[:, 1:].reshape(2, *x.shape), *through)
        case Products(function) if function is as_matrices:
            for x, line in zip(node.operands, (terms[..., :1], terms[..., :1, :]), strict=False):
                if (terms == line).all():
                    yield from _sources(x, line, np.zeros((), int), *through, "products")
        case Reduce() | Products() | Opaque():
            pass
        case op:
            for x in dict.fromkeys(node.operands[: 1 if isinstance(op, ANNOTATIONS) else None]):
                yield from _sources(x, terms, rows, *through, getattr(op, "name", "arithmetic"))


def _distinct(rng: Generator, shape: Shape) -> Array:
    """Small whole numbers, none zero, of which 16 in a row all differ: a neighbour's bias shows."""
    count = math.prod(shape)
    values = np.tile(np.r_[-8:0, 1:9], (-(-count // 16), 1))
    return rng.permuted(values, axis=1).ravel()[:count].reshape(shape)
