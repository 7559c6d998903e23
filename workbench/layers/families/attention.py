"""Scaled dot-product attention, alone (SDPA) and between projections (MultiHeadAttention)."""

import math
from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np
from numpy.random import Generator

from workbench.errors import require
from workbench.layers.bounded import Bounded
from workbench.layers.functions import softmax
from workbench.layers.probes import Probe, units
from workbench.layers.record import Layer, Param, Params, Shapes, Weight, check_rank, flag, sample
from workbench.layers.sums import matmul
from workbench.numerics.arrays import Array, Shape
from workbench.testcases.case import Case
from workbench.testcases.data import Domain

Item = TypeVar("Item")

_NEGLIGIBLE = 200.0  # a score this far below the best one has no share in any format
_PROBE_WIDTH = 256
_VALUE_SIZE = 64  # in a probe, so that one key's share is far above what float16 may flush
_PROBE_AXES = ("key or feature (modulo their number)",)


def _shift(scores: Array, error: Array) -> Array:
    """The most that each share of a softmax moves while every score stays within its error."""

    def share(own: Array, others: Array) -> Array:
        top = others.max(-1, keepdims=True)
        powers = np.exp(others - top)
        # Sums from both ends, as subtracting a term from the total would cancel.
        before, after = np.zeros_like(powers), np.zeros_like(powers)
        before[..., 1:] = powers[..., :-1].cumsum(-1)
        after[..., :-1] = powers[..., :0:-1].cumsum(-1)[..., ::-1]
        return 1 / (1 + np.exp(np.log(before + after) + top - own))

    low, high = scores - error, scores + error
    exact = share(scores, scores)
    shift = np.maximum(share(high, low) - exact, exact - share(low, high))
    return np.where(np.isfinite(error).all(-1, keepdims=True), shift, np.inf)


def _shares(scores: Bounded, mask: Bounded | None) -> Bounded:
    """A softmax that follows each score's error on its own, so that a masked one harms no other."""
    masked = scores if mask is None else (scores + mask).staged()
    shares = softmax(Bounded(masked.value, masked.arithmetic), -1)
    if masked.is_exact:
        return shares
    # A mask of -inf, or one so low that the sum may overflow, hides its key for certain.
    best = np.fmax.reduce(masked.value - masked.limit, -1, keepdims=True)
    is_hidden = masked.value / 2 + scores.limit < np.minimum(best, 0) - _NEGLIGIBLE
    budget, limit = (
        _shift(masked.value, np.where(is_hidden, 0, error))
        for error in (masked.budget, masked.limit)
    )
    # The softmax's own relative error applies to the shifted share too.
    return shares.loosened(budget, limit * (1 + np.fmin(shares.limit / shares.value, 1)))


def _attend(q: Bounded, k: Bounded, v: Bounded, scale: float, mask: Bounded | None) -> Bounded:
    """Each is (heads, rows, features). The scale may be applied to q or to the scores."""
    scores = (matmul(q.staged(), k.transpose(0, 2, 1)).staged() * scale).staged()
    return matmul(_shares(scores, mask).staged(), v)


def _check_mask(shape: Shape, heads: int, queries: int, keys: int, *others: Shape) -> None:
    forms = [(queries, keys), (heads, queries, keys), *others]
    require(shape in forms, f"the mask has shape {shape}, but must be one of {forms}.")


def _folded(chosen: Array, length: int) -> Array:
    """A probe's term t stands for index t % length in each sum, so that one term is one product."""
    return np.bincount(np.flatnonzero(chosen) % length, minlength=length) > 0


def _unit(size: float) -> float:
    """A power of two, which every format holds, that brings `size` near 1."""
    return 2.0 ** min(max(-round(math.log2(size)), -8), 8)


def _spread(mask: Array) -> float:
    """The usual size of a sum of ±1 over the mask."""
    return math.sqrt(max(mask.sum(), 1))


def sdpa_scale(p: Params, features: int) -> float:
    return p.scale or features**-0.5


def _sdpa_shapes(p: Params, shapes: Shapes) -> Shapes:
    q, k, v = shapes[:3]
    for shape in (q, k, v):
        check_rank(shape, 3)
    require(
        q[2] == k[2] and k[:2] == v[:2] and q[0] % k[0] == 0,
        f"query {q}, key {k} and value {v} must be (heads, queries, features), (groups, keys,"
        " features) and (groups, keys, any), where groups divides heads.",
    )
    if p.attn_mask:
        _check_mask(shapes[3], q[0], q[1], k[1], (1, q[1], k[1]))
    return [(*q[:2], v[2])]


def _sdpa(p: Params, q: Bounded, k: Bounded, v: Bounded, mask: Bounded | None = None) -> Bounded:
    groups = np.arange(q.shape[0]) // (q.shape[0] // k.shape[0])
    return _attend(q, k[groups], v[groups], sdpa_scale(p, q.shape[2]), mask)


def _sdpa_probe(case: Case) -> Probe:
    _, keys, features = case.input_shapes[1]

    def make(chosen: Array, rng: Generator, sign: int) -> Case:
        q, k, v, *mask = (units(rng, shape) for shape in case.input_shapes)
        rows, columns = _folded(chosen, keys)[:, None], _folded(chosen, features)
        unit = _unit(abs(sdpa_scale(case.params, features)) * _spread(columns))
        return case.holding([q * columns * np.float32(unit) + 0, k, v * rows + 0, *mask], {})

    return Probe((max(keys, features),), _PROBE_AXES, make, _PROBE_WIDTH)


def sources(p: Params, inputs: Sequence[Item]) -> tuple[Item, Item, Item]:
    """Query, key and value. The last one given stands for those left out; a mask comes after."""
    given = inputs[: len(inputs) - p.attn_mask]
    require(
        1 <= len(given) <= 3,
        f"with attn_mask={p.attn_mask} it takes {1 + p.attn_mask} to {3 + p.attn_mask} inputs,"
        f" got {len(inputs)}.",
    )
    return given[0], given[:2][-1], given[-1]


def _multi_head_derive(p: Params, shapes: Shapes) -> dict[str, Any]:
    q, k, v = sources(p, shapes)
    for shape in (q, k, v):
        check_rank(shape, 2)
    require(
        p.embed_dim % p.num_heads == 0,
        f"num_heads={p.num_heads} must divide embed_dim={p.embed_dim}.",
    )
    scale = p.scale or (p.embed_dim // p.num_heads) ** -0.5
    return {"weight_data_size": p.embed_dim * q[1], "kdim": k[1], "vdim": v[1], "scale": scale}


def _multi_head_shapes(p: Params, shapes: Shapes) -> Shapes:
    q, k, v = sources(p, shapes)
    require(k[0] == v[0], f"key {k} and value {v} must have as many rows as each other.")
    if p.attn_mask:
        _check_mask(shapes[-1], p.num_heads, q[0], k[0])
    return [q]


def _multi_head_weights(p: Params) -> dict[str, Weight]:
    embed, qdim, weights = p.embed_dim, p.weight_data_size // p.embed_dim, {}
    shapes = {"q": (embed, qdim), "k": (embed, p.kdim), "v": (embed, p.vdim), "out": (qdim, embed)}
    for name, shape in shapes.items():
        # As in a trained layer. Larger weights would give every query a single key.
        reach = 2 / math.sqrt(max(shape[1], 1))
        weights[f"{name}_weight_data"] = Weight(shape, tagged=True, domain=Domain(-reach, reach))
        weights[f"{name}_bias_data"] = Weight(shape[:1])
    return weights


def _multi_head(p: Params, *inputs: Bounded, **weights: Bounded) -> Bounded:
    def project(name: str, x: Bounded) -> Bounded:
        matrix = weights[f"{name}_weight_data"].transpose(1, 0)
        return matmul(x, matrix, weights[f"{name}_bias_data"])

    q, k, v = (
        project(name, x).reshape(x.shape[0], p.num_heads, -1).transpose(1, 0, 2)
        for name, x in zip("qkv", sources(p, inputs), strict=True)
    )
    mixed = _attend(q, k.staged(), v.staged(), p.scale, inputs[-1] if p.attn_mask else None)
    return project("out", mixed.staged().transpose(1, 0, 2).reshape(-1, p.embed_dim))


def _uneven(rng: Generator, shape: Shape) -> Array:
    """Every format holds these, and unlike ±1 they seldom cancel. Biases are the smaller."""
    return units(rng, shape) * rng.integers(48, 96, shape, np.int8) / (64 if shape[1:] else 256)


def _multi_head_probe(case: Case) -> Probe:
    p = case.params
    (_, qdim), (keys, _), _ = sources(p, case.input_shapes)
    widths = {"q": qdim, "k": p.kdim, "v": p.vdim}

    def make(chosen: Array, rng: Generator, sign: int) -> Case:
        embed, rows = _folded(chosen, p.embed_dim), _folded(chosen, keys)
        inputs = [units(rng, shape) for shape in case.input_shapes]
        sources(p, inputs)[2][...] *= rows[:, None]
        weights = {name: _uneven(rng, array.shape) for name, array in case.weights.items()}
        for name, width in widths.items():
            columns = _folded(chosen, width)
            weights[f"{name}_weight_data"] *= embed[:, None] * columns * _unit(_spread(columns))
            weights[f"{name}_bias_data"] *= embed
        weights["out_bias_data"] *= _folded(chosen, qdim)
        weights["v_weight_data"] *= _VALUE_SIZE
        for name in ("v_bias_data", "out_bias_data"):  # so that they do not drown a key's share
            weights[name] *= _VALUE_SIZE * _unit(keys / _spread(rows))
        fullest_head = max(embed.reshape(p.num_heads, -1), key=np.sum)
        for name in ("q_weight_data", "q_bias_data"):  # so that every key keeps a fair share
            weights[name] *= _unit(2 * abs(p.scale) * _spread(fullest_head))
        return case.holding([x + 0 for x in inputs], {k: w + 0 for k, w in weights.items()})

    terms = max(p.embed_dim, keys, *widths.values())
    return Probe((terms,), _PROBE_AXES, make, _PROBE_WIDTH)


def _shared_params(quantized: str) -> tuple[Param, ...]:
    return (
        flag("attn_mask", 5),
        Param("scale", 6, 0.0, kind="float"),  # 1 / √(features in a head), if it is left at 0
        Param("kv_cache", 7, choices=(0,)),  # ncnn keeps the layout of its caches to itself
        Param(quantized, 18, choices=(0,)),
    )


LAYERS = (
    Layer(
        name="SDPA",
        params=_shared_params("int8_scale_term"),
        arity=lambda p: 3 + p.attn_mask,
        shapes=_sdpa_shapes,
        reference=_sdpa,
        probe=_sdpa_probe,
        samples=(
            sample((16, 5, 8), (16, 7, 8), (16, 7, 8)),
            sample((1, 1, 1), (1, 1, 1), (1, 1, 1)),
            sample((8, 3, 17), (2, 9, 17), (2, 9, 4), (3, 9), attn_mask=1),
            sample((12, 4, 5), (4, 16, 5), (4, 16, 7), (12, 4, 16), attn_mask=1, scale=0.3),
            sample((3, 17, 16), (1, 2, 16), (1, 2, 9), (1, 17, 2), attn_mask=1),
        ),
    ),
    Layer(
        name="MultiHeadAttention",
        params=(
            Param("embed_dim", 0, least=1),
            Param("num_heads", 1, 1, least=1),
            Param("weight_data_size", 2),
            Param("kdim", 3, follows="embed_dim"),
            Param("vdim", 4, follows="embed_dim"),
            *_shared_params("quantize_term"),
        ),
        arity=lambda p: None,
        derive=_multi_head_derive,
        shapes=_multi_head_shapes,
        weights=_multi_head_weights,
        reference=_multi_head,
        probe=_multi_head_probe,
        samples=(
            sample((16, 24), embed_dim=24, num_heads=3),
            sample((1, 1), embed_dim=1),
            sample((8, 5), (13, 9), (8, 13), embed_dim=16, num_heads=4, attn_mask=1),
            sample((12, 8), (4, 7), (4, 17), (2, 12, 4), embed_dim=6, num_heads=2, attn_mask=1),
            sample((5, 16), (9, 12), (9, 3), embed_dim=8, scale=0.2),
            sample((16, 7), (16, 16), embed_dim=15, num_heads=5, attn_mask=1),
        ),
    ),
)
