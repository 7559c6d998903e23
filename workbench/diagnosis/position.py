"""Signatures in where the bad elements are."""

import math
from collections.abc import Iterable, Sequence

import numpy as np

from workbench.diagnosis.evidence import Evidence
from workbench.numerics.arrays import Array, axis_names
from workbench.programs.primitives import Constant
from workbench.reports.report import Finding

_BY_CHANCE = 1e-3
_DENSE = 0.25  # of a faulty region is bad: a ReLU, for one, hides half
_ROW = 8  # bad elements
_TILES = (2, 3, 4, 6, 8, 12, 16, 32)


def explains(region: Array, bad: Array) -> bool:
    """A pattern of positions. A tiny tensor cannot rule out chance, so there it must fit exactly."""
    region = np.broadcast_to(region, bad.shape)
    is_exact = 1 < bad.sum() < bad.size < 64 and np.array_equal(region, bad)
    return bool(is_exact or beyond_chance(region, bad))


def beyond_chance(region: Array, bad: Array, free: int = 0, dense: float = _DENSE) -> bool:
    """The region holds every bad element, is full of them, and would not do so by chance.

    `free` is how many of the bad elements went into choosing it.
    """
    region = np.broadcast_to(region, bad.shape)
    size, count = int(region.sum()), int(bad.sum())
    if (bad & ~region).any() or count < dense * size or count <= free:
        return False

    def ways(n: int) -> float:
        return math.lgamma(n - free + 1) - math.lgamma(n - count + 1)

    return ways(size) - ways(bad.size) < math.log(_BY_CHANCE)


def lane(evidence: Evidence, bad: Array) -> Finding | None:
    if evidence.layout.pack == 1 or not (found := _period(evidence, bad, 0)):
        return None
    text, is_last = found
    return Finding(
        "lane",
        f"every bad element has {text}. Check {'the last lane' if is_last else 'those lanes'} of the"
        " pack, and the weights that go with it.",
        ((0, tuple(_hit(bad, 0).tolist())),),
    )


def _period(evidence: Evidence, bad: Array, axis: int) -> tuple[str, bool] | None:
    """The remainders that the bad indices share, and whether that is only the last one."""
    length, hit, name = bad.shape[axis], _hit(bad, axis), evidence.axes[axis]
    for modulus in (2, 4, 8, 16):
        lanes = np.unique(hit % modulus)
        members = np.isin(np.arange(length) % modulus, lanes)
        repeats = len(hit) >= 2 * len(lanes) or length <= modulus == evidence.layout.pack
        is_periodic = len(lanes) < min(modulus, length) and len(hit) >= 0.75 * members.sum()
        if repeats and is_periodic and explains(_along(members, axis, bad), bad):
            text = f"{name} mod {modulus} = {listed(lanes)} ({name} = {listed(hit)})"
            return text, list(lanes) == [modulus - 1]
    return None


def tail(evidence: Evidence, bad: Array) -> Finding | None:
    """A suffix of one axis, of a channel's positions, or of the whole tensor."""
    fits = []
    for name, axis, view in _runs(bad, evidence.axes):
        length, start = view.shape[axis], int(_hit(view, axis)[0])
        rest = length - start
        is_short = rest <= length / 2 or any(rest == length % tile for tile in _TILES)
        suffix = np.broadcast_to(_along(np.arange(length) >= start, axis, view), view.shape)
        if start and is_short and explains(suffix, view) and not _is_a_few_rows(suffix, bad):
            message = (
                f"only the last {rest} of {length} along {name} are bad, from index {start}."
                " The loop over the remainder is missing or wrong."
            )
            marks = ((axis, tuple(range(start, length))),) if view is bad else ()
            fits.append((rest * view.size // length, Finding("tail", message, marks)))
    return min(fits, key=lambda fit: fit[0])[1] if fits else None


def _is_a_few_rows(suffix: Array, bad: Array) -> bool:
    """A row's elements often go wrong together, and a few such rows may lie near the end by chance."""
    spanned, hit = (len(_hit(each.reshape(bad.shape), 0)) for each in (suffix, bad))
    return spanned < len(bad) and hit <= spanned / 2 and bad.sum() >= _ROW * hit


def body(evidence: Evidence, bad: Array) -> Finding | None:
    """The opposite of `tail`: whole vectors are bad, and the remainder is right."""
    for name, axis, view in _runs(bad, evidence.axes)[bad.ndim - 1 :]:
        length, end = view.shape[axis], int(_hit(view, axis)[-1]) + 1
        is_body = end < length and any(end == length - length % tile for tile in (4, 8, 16))
        if is_body and explains(_along(np.arange(length) < end, axis, view), view):
            return Finding(
                "tail",
                f"the first {end} of {length} along {name} are bad and the last {length - end} right."
                " The vector body and the scalar remainder compute different things.",
            )
    return None


def is_remainder(bad: Array, pack: int) -> bool:
    """The bad suffix is just what a loop over whole tiles leaves over."""
    return any(
        (hit := _hit(view, axis))[0]
        and any(hit[0] == view.shape[axis] // tile * tile for tile in (*_TILES[::2], pack))
        for _, axis, view in _runs(bad, axis_names(bad.ndim))
    )


def border(evidence: Evidence, bad: Array) -> Finding | None:
    spatial, case = range(1, bad.ndim), evidence.case
    has_edges = any(name.startswith(("pad_", "resize_type", "top")) for name in case.params)
    if not spatial or not (_has_padding(evidence) if case.record.is_users else has_edges):
        return None
    # A side's depth is how many of its lines are far fuller of bad elements than the middle is.
    frame, sides, marks = np.zeros(bad.shape, bool), [], []
    for axis in spatial:
        share = bad.mean(tuple(a for a in range(bad.ndim) if a != axis))
        is_full = share > share.min() + 0.35 * (share.max() - share.min())
        if share.max() < 1.5 * share.min() or is_full.all():
            continue
        before, after = int(is_full.argmin()), int(is_full[::-1].argmin())
        edge = (np.arange(len(share)) < before) | (np.arange(len(share)) >= len(share) - after)
        frame |= _along(edge, axis, bad)
        name = evidence.axes[axis]
        sides += [f"{name} < {before}"] * bool(before) + [f"{name} >= {len(share) - after}"] * bool(
            after
        )
        marks.append((axis, tuple(np.flatnonzero(edge).tolist())))
        if max(before, after) > _reach(evidence):
            return None
    if not sides or not explains(frame, bad):
        return None
    # One far side alone may as well be a remainder loop, unless windows hang over the edge there.
    if len(sides) == 1 and ">=" in sides[0]:
        is_deep = len(marks[0][1]) > 1 and is_remainder(bad, evidence.layout.pack)
        if is_deep or not (_is_padded(evidence) and evidence.actual[bad].any()):
            return None
    return Finding(
        "border",
        f"the bad elements lie at the edge ({' or '.join(sides)}), and the inside is right. Check the"
        " padding, the bounds test and, for an average, the divisor.",
        tuple(marks),
    )


def broadcast(evidence: Evidence, bad: Array) -> Finding | None:
    """Only the start of an axis is right, and the layer has an operand that is reused."""
    case, pack = evidence.case, evidence.layout.pack
    reuses = any(shape != bad.shape for shape in case.input_shapes[1:]) or (
        len(case.inputs) > 1 and case.input_shapes[0] != bad.shape
    )
    per_channel = (
        evidence.input is not None
        and case.weights
        and all(w.ndim == 1 for w in case.weights.values())
    )
    for axis, length in enumerate(bad.shape):
        hit, name = _hit(bad, axis), evidence.axes[axis]
        first = int(hit[0])
        is_start = first == 1 or (axis == 0 and first == pack)
        copies = is_start and (evidence.actual == evidence.actual.take([0], axis)).all()
        fits = (
            is_start and (reuses or per_channel or copies) and len(hit) >= 0.75 * (length - first)
        )
        if fits and explains(_along(np.arange(length) >= first, axis, bad), bad):
            return Finding(
                "broadcast",
                f"only {f'{name} = 0' if first == 1 else 'the first block'} is right. An operand is walked"
                f" along {name} where it should stay, or stays where it should be walked: check its strides.",
                ((axis, tuple(range(first, length))),),
            )
    return None


def extent(evidence: Evidence, bad: Array) -> str:
    """Whatever the bad elements have in common, for a finding that names no cause."""
    confined = []
    for axis, name in enumerate(evidence.axes):
        if period := _period(evidence, bad, axis):
            confined.append(period[0])
        elif len(hit := _hit(bad, axis)) <= min(4, bad.shape[axis] / 2):
            confined.append(f"{name} = {listed(hit)}")
    return f" All have {' and '.join(confined)}." if confined and bad.sum() > 1 else ""


def listed(indices: Iterable[object], between: str = ", ") -> str:
    words = list(map(str, indices))
    return between.join(words[:8] + ["..."] * (len(words) > 8))


def _reach(evidence: Evidence) -> int:
    """How far in from the edge padding can matter."""
    sizes = ("pad_", "kernel_", "top", "bottom", "left", "right", "front", "behind")
    numbers = [
        v
        for name, v in evidence.case.params.items()
        if name.startswith(sizes) and isinstance(v, int)
    ]
    return max([3, *numbers])


def _has_padding(evidence: Evidence) -> bool:
    """The reference puts one constant around its data."""
    return any(
        node.only_moves and any(isinstance(x.op, Constant) and x.size == 1 for x in node.operands)
        for node in evidence.fitter.oracle.program.live
    )


def _is_padded(evidence: Evidence) -> bool:
    p = evidence.case.params
    pads = (value for name, value in p.items() if name.startswith("pad_") and name != "pad_mode")
    return any(pads) or p.get("pad_mode", 1) != 1 or not any(name.startswith("pad_") for name in p)


def _runs(bad: Array, names: Sequence[str]) -> list[tuple[str, int, Array]]:
    """The ways that loops run over a tensor: (name, axis, view)."""
    runs = [(name, axis, bad) for axis, name in enumerate(names)]
    if bad.ndim > 2:
        runs.append(
            (
                f"the positions of {'a channel' if names[0] == 'c' else f'one {names[0]}'}",
                1,
                bad.reshape(len(bad), -1),
            )
        )
    if bad.ndim > 1:
        runs.append(("the flat index", 0, bad.ravel()))
    return runs


def _hit(bad: Array, axis: int) -> Array:
    return np.flatnonzero(bad.any(tuple(a for a in range(bad.ndim) if a != axis)))


def _along(mask: Array, axis: int, like: Array) -> Array:
    return mask.reshape([-1 if a == axis else 1 for a in range(like.ndim)])
