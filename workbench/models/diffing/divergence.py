"""The layer at which a converted model stops computing what its source does.

A blob with no pair is no fault in itself: the two may fuse their layers differently. It is one
if nothing after it has a pair either, all the way to an output.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain

import numpy as np

from workbench.errors import WorkbenchError
from workbench.models.diffing.pairing import RELATED, Pairing
from workbench.models.diffing.pool import Match, Pool, distance, plain
from workbench.models.diffing.side import Side, exactly, is_data
from workbench.models.graph import INPUT, Node
from workbench.models.steps import operands_of
from workbench.models.trace import percent
from workbench.numerics.arrays import Array

_MOVES = {
    *("split", "noop", "identity", "reshape", "view", "flatten", "squeeze", "unsqueeze", "cast"),
    *("expanddims", "permute", "transpose", "contiguous", "to", "dropout", "input"),
}  # fmt: skip
_SCALED = "Each channel is only scaled or shifted, as with another eps, norm or bias."
_SEARCHED = 60  # layers without a pair, among which one is sought that resembles the source's
_RIVALS = 16  # the layers after it that may resemble the same one more


@dataclass(frozen=True)
class Divergence:
    node: Node
    finding: str
    stretch: tuple[Node, ...] = ()  # the layers that it could be in, where there are several
    # The nearest blob to it that can be compared, and its counterpart.
    blob: str | None = None
    match: Match | None = None


def is_move(node: Node) -> bool:
    return node.layer.lower() in _MOVES


def carriers(side: Side) -> set[str]:
    """The blobs that come from float inputs or embeddings, and so not masks or shapes."""
    found: set[str] = set()
    for node in side.model.nodes:
        starts = node.layer == INPUT or any(w.ndim > 1 for w in node.weights.values())
        if starts or node.is_quantized or found.intersection(node.inputs):
            made = (y for y in node.outputs if y in side.blobs)
            found.update(y for y in made if is_data(side.blobs[y]) or node.is_quantized)
    return found


def unpaired_tail(side: Side, blobs: list[str], paired: set[str]) -> list[Node]:
    carried = carriers(side)
    nodes = side.behind(blobs, lambda blob: blob in paired)
    return [node for node in nodes if carried.intersection(node.outputs)]


def first_divergence(pairing: Pairing) -> Divergence | None:
    source, converted = pairing.source, pairing.converted
    ends = [blob for blob in converted.model.outputs if blob in converted.blobs]
    if pairing.stopped:
        ends += converted.data_inputs(pairing.stopped[0])
    astray = unpaired_tail(converted, ends, set(pairing.pairs))
    unmet = unpaired_tail(source, list(source.model.outputs), pairing.found)
    if pairing.stopped and not astray:
        return Divergence(pairing.stopped[0], f"It cannot run. {pairing.stopped[1]}")
    if astray and (unmet or pairing.stopped):
        return _located(pairing, astray, {blob for node in unmet for blob in node.outputs})
    return _at_the_end(pairing, astray, unmet)


def _at_the_end(pairing: Pairing, astray: list[Node], unmet: list[Node]) -> Divergence | None:
    """One goes on where the other ends. One more activation is a slip; a longer tail is a choice."""
    extra = [node for node in astray or unmet if not is_move(node)]
    side = pairing.converted if astray else pairing.source
    sizes = [{side.blobs[x].size for x in (*node.inputs, *node.outputs)} for node in extra]
    is_deep = any(side.makers[x] in extra for node in extra for x in node.inputs)
    if not extra or is_deep or any(len(each) > 1 for each in sizes):
        return None
    if astray:
        return Divergence(extra[0], "The source ends before it.")
    for blob, paired in pairing.pairs.items():
        expected = pairing.source.blobs[extra[0].inputs[0]]
        if _alike(expected, paired.values, pairing.tolerances.get(blob, RELATED)):
            return _lacking(pairing, blob, extra[0])
    return None


def _alike(expected: Array, y: Array, within: float, key: str = "") -> Match | None:
    pool = Pool()
    pool.add(key, expected)
    return next(iter(pool.near(y, within)), None)


def _located(pairing: Pairing, astray: list[Node], unmet: set[str]) -> Divergence:
    converted = pairing.converted
    for index, node in enumerate(astray[:_SEARCHED]):
        if lacking := _lacks_a_layer(pairing, node, unmet):
            return lacking
        blob, match = _counterpart(pairing, node, astray[index + 1 :][:_RIVALS], unmet)
        if match:
            break
    else:
        first = next((node for node in astray if not is_move(node)), astray[0])
        return Divergence(first, _unlike(pairing, first, unmet))
    stretch = unpaired_tail(converted, [blob], set(pairing.pairs))
    stretch = [each for each in stretch if not is_move(each)] or [node]
    y = converted.blobs[blob]
    for each in stretch[:-1]:
        if _is_extra(pairing, each, blob, match):
            return Divergence(each, "Without it the two agree.", (), blob, match)
    hint = _hint(
        *(converted.model.channels_first(plain(x)) for x in (pairing.expected(match, y), y))
    )
    # Where the source has several products here too, the first ones should have been paired.
    theirs = unpaired_tail(pairing.source, [match.key], pairing.found)
    products = [index for index, each in enumerate(stretch) if _has_matrix(each)]
    if len(products) > 1 and sum(map(_has_matrix, theirs)) >= len(products):
        stretch = stretch[: products[1]]
    culprit = _likeliest(pairing, stretch, hint)
    subject = "It" if culprit.label == node.label else f"After it, {node.label}"
    finding = f"{subject} is {percent(match.error)} off {_described(pairing, match.key)}."
    several = tuple(stretch) if len(stretch) > 1 else ()
    return Divergence(culprit, f"{finding} {hint}".strip(), several, blob, match)


def _likeliest(pairing: Pairing, stretch: list[Node], hint: str) -> Node:
    """Where values cannot tell, weights may: some that are nearly the source's, or not in it at all."""
    if len(stretch) == 1:
        return stretch[0]
    if hint == _SCALED:
        stretch = [node for node in stretch if not _has_matrix(node)] or stretch
    altered = filter(pairing.weights.are_altered, stretch)
    return next(chain(altered, filter(pairing.weights.are_foreign, stretch)), stretch[0])


def _has_matrix(node: Node) -> bool:
    return any(w.squeeze().ndim > 1 for w in node.weights.values())


def _described(pairing: Pairing, blob: str) -> str:
    maker = pairing.source.makers[blob]
    return f"the source's {maker.layer} {maker.label}"


def _frontier(pairing: Pairing, node: Node, unmet: set[str], depth: int) -> list[str]:
    """The source's unmet blobs that come soon after the last pairs before this node."""
    converted, source = pairing.converted, pairing.source
    past = [*unpaired_tail(converted, list(node.inputs), set(pairing.pairs)), node]
    anchors = {
        pairing.pairs[x].match.key for each in past for x in each.inputs if x in pairing.pairs
    }
    # The source may read a copy or a view of the blob that was paired.
    for blob in list(anchors):
        while is_move(maker := source.makers[blob]) and maker.layer != INPUT:
            anchors.add(blob := maker.inputs[0])
    depths, found = dict.fromkeys(anchors, 0), []
    for each in source.model.nodes:
        reached = [depths[x] for x in each.inputs if x in depths] or [0] * (not anchors)
        if (
            reached
            and min(reached) < depth + len(past)
            and (is_move(each) or unmet & {*each.outputs})
        ):
            for blob in each.outputs:
                depths.setdefault(blob, min(reached) + (not is_move(each)))
                found += [blob] * (blob in unmet)
    return found


def _counterpart(
    pairing: Pairing, node: Node, after: list[Node], unmet: set[str]
) -> tuple[str, Match | None]:
    """The source's blob that it most resembles, unless a later node is nearer to that or an earlier one."""
    converted, order = pairing.converted, list(pairing.source.blobs)
    near = set(_frontier(pairing, node, unmet, 24))
    for blob in node.outputs:
        y = converted.blobs[blob]
        if not is_data(y):
            continue
        matches = pairing.pool.near(y, RELATED, among=near.__contains__)
        if not matches:
            continue
        for later in after:
            z = converted.blobs.get(later.outputs[0])
            rivals = pairing.pool.near(z, RELATED, among=near.__contains__) if z is not None else []
            is_nearer = rivals and rivals[0].error < matches[0].error
            if is_nearer and order.index(rivals[0].key) <= order.index(matches[0].key):
                break
        else:
            return blob, matches[0]
    return "", None


def _agrees(pairing: Pairing, node: Node, operands: list[Array], unmet: set[str]) -> bool:
    """On these operands it, or a node just after it, gives one of the source's unmet blobs."""
    try:
        for each in (node, *pairing.converted.chain(node.outputs[0], 2)):
            operands = list(exactly(each, operands))
            within = pairing.tolerances.get(each.outputs[0], 0)
            if is_data(operands[0]) and pairing.pool.near(
                operands[0], within, 1, unmet.__contains__
            ):
                return True
    except WorkbenchError:
        pass
    return False


def _repeats(node: Node, x: Array) -> bool:
    """A wrong activation often leaves the right one's output as it is. It is not a missing one."""
    if len(node.inputs) > 1 or _has_matrix(node) or is_move(node):
        return is_move(node)
    return np.array_equal(exactly(node, [x])[0], x)


def _lacks_a_layer(pairing: Pairing, node: Node, unmet: set[str]) -> Divergence | None:
    """It would agree if one of its inputs had been through the source's next layer."""
    source, blobs = pairing.source, pairing.converted.blobs
    for blob in (x for x in node.inputs if x in pairing.pairs):
        for key in _frontier(pairing, node, unmet, 1):
            skipped = source.makers[key]
            if len(skipped.inputs) != 1 or _has_matrix(skipped):
                continue
            before = source.blobs[skipped.inputs[0]]
            match = _alike(before, blobs[blob], 1e-6, key)
            if match and before.shape == source.blobs[key].shape and not is_move(skipped):
                mended = {**blobs, blob: pairing.expected(match, blobs[blob])}
                if not _repeats(node, mended[blob]) and _agrees(
                    pairing, node, operands_of(node, mended), unmet - {key}
                ):
                    return _lacking(pairing, blob, skipped)
    return None


def _lacking(pairing: Pairing, blob: str, skipped: Node) -> Divergence:
    converted, key = pairing.converted, skipped.outputs[0]
    while is_move(maker := converted.makers[blob]) and maker.layer not in (
        INPUT,
        "Identity",
        "Noop",
    ):
        blob = maker.inputs[0]
    y = converted.blobs[blob]
    match = _alike(pairing.source.blobs[skipped.inputs[0]], y, RELATED, key)
    if match:
        match = Match(key, distance(pairing.expected(match, y), y), match.theirs, match.ours)
    return Divergence(maker, f"It lacks {_described(pairing, key)}.", (), blob, match)


def _is_extra(pairing: Pairing, node: Node, blob: str, match: Match) -> bool:
    converted = pairing.converted
    x, y = (converted.blobs[each[0]] for each in (node.inputs or node.outputs, node.outputs))
    if len(node.inputs) != 1 or x.shape != y.shape:
        return False
    later = converted.behind([blob], lambda each: each in pairing.pairs or each in node.outputs)
    try:
        z = Side(converted.model, {**converted.blobs, node.outputs[0]: x}).run(later).blobs[blob]
    except WorkbenchError:
        return False
    return distance(pairing.expected(match, z), z) <= pairing.tolerances.get(blob, 0)


def _unlike(pairing: Pairing, node: Node, unmet: set[str]) -> str:
    shape = pairing.converted.blobs[node.outputs[0]].shape
    text = f"Nothing in the source resembles its output, of shape {shape}."
    for blob in _frontier(pairing, node, unmet, 1):
        if not is_move(pairing.source.makers[blob]):
            shape = pairing.source.blobs[blob].shape
            return f"{text} At that point {_described(pairing, blob)} gives {shape}."
    return text


def _hint(expected: Array, actual: Array) -> str:
    """What the error's pattern says, with channels first. Nothing, unless it is clear."""
    return next(_hints(np.atleast_1d(expected), np.atleast_1d(actual)), "")


def _hints(expected: Array, actual: Array) -> Iterator[str]:
    error = np.abs(actual - expected)
    wrong = error > 0.02 * error.max()
    a, b = (x.reshape(len(x), -1) for x in (expected, actual))
    small = 0.02 * np.linalg.norm(error)
    channels = np.flatnonzero(wrong.reshape(a.shape).any(1))
    if len(channels) == 2 and np.linalg.norm(a[channels[::-1]] - b[channels]) < small:
        yield f"Channels {channels[0]} and {channels[1]} are swapped."
    if expected.ndim > 2 and min(expected.shape[-2:]) > 6 and not wrong[..., 3:-3, 3:-3].any():
        yield "Only its border differs, as with other padding."
    if (expected > 0).any() and (expected <= 0).any() and not wrong[expected > 0].any():
        yield "It differs only where the source's is not positive, as with another activation."
    if a.shape[1] > 8:
        a, b = (x - x.mean(1, keepdims=True) for x in (a, b))
        scales = (a * b).sum(1, keepdims=True) / np.maximum((a * a).sum(1, keepdims=True), 1e-300)
        if np.linalg.norm(b - scales * a) < small:
            yield _SCALED
