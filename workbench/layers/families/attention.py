"""Scaled dot-product attention, alone (SDPA) and between projections (MultiHeadAttention)."""

import math
from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np

from workbench.errors import require
from workbench.layers.domain import Domain
from workbench.layers.functions import softmax
from workbench.layers.record import Layer, Param, Params, Shapes, Weight, check_rank, flag, sample
from workbench.numerics.arrays import Shape
from workbench.programs.graph import (
    Node,
    matmul,
)

Item = TypeVar("Item")


def _attend(q: Node, k: Node, v: Node, scale: float, mask: Node | None) -> Node:
    """Each is (heads, rows, features). A row in which every key is masked gives zeros."""
    scores = matmul(q, k.transpose(0, 2, 1), term="feature") * scale
    shares = softmax(scores if mask is None else scores + mask, {-1: "key"}, mask is not None)
    return matmul(shares, v, term="key")


def _check_mask(shape: Shape, heads: int, queries: int, keys: int, *others: Shape) -> None:
    forms = [(queries, keys), (heads, queries, keys), *others]
    require(shape in forms, f"the mask has shape {shape}, but must be one of {forms}.")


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


def _sdpa(p: Params, q: Node, k: Node, v: Node, mask: Node | None = None) -> Node:
    groups = np.arange(q.shape[0]) // (q.shape[0] // k.shape[0])
    return _attend(q, k[groups], v[groups], sdpa_scale(p, q.shape[2]), mask)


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


def _multi_head(p: Params, *inputs: Node, **weights: Node) -> Node:
    def project(name: str, x: Node) -> Node:
        matrix = weights[f"{name}_weight_data"].transpose(1, 0)
        return matmul(x, matrix, weights[f"{name}_bias_data"], f"feature of {name}")

    q, k, v = (
        project(name, x).reshape(x.shape[0], p.num_heads, -1).transpose(1, 0, 2)
        for name, x in zip("qkv", sources(p, inputs), strict=True)
    )
    mixed = _attend(q, k, v, p.scale, inputs[-1] if p.attn_mask else None)
    return project("out", mixed.transpose(1, 0, 2).reshape(-1, p.embed_dim))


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
