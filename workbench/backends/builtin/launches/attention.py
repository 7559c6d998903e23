"""Attention, from matrix products and a softmax; and rotary embedding.

Axes: h is the head, s the query, t the key, and k whichever is being summed.
"""

from workbench.backends.builtin.launches.product import constant, multiply
from workbench.backends.builtin.launches.softmax import softmax
from workbench.backends.builtin.launches.view import View
from workbench.backends.builtin.run import Run
from workbench.layers.families.attention import sdpa_scale, sources
from workbench.tensors.buffer import Buffer


def _scratch(run: Run, *shape: int) -> Buffer:
    """With the output's pack, padded if need be, so that every launch has vectors of one width."""
    return run.scratch(shape, pack=run.y.layout.pack)


def _mask(run: Run) -> View | None:
    mask = run.inputs[-1]
    return View(mask, "hst"[-len(mask.layout.shape) :]) if run.p.attn_mask else None


def _sdpa(run: Run) -> None:
    query, key, value = run.inputs[:3]
    (heads, queries, features), (groups, keys, _) = query.layout.shape, key.layout.shape
    share, scale = heads // groups, sdpa_scale(run.p, features)
    scores = _scratch(run, heads, queries, keys)
    pair = View(query, "hsk"), View(key, "htk")
    multiply(run, *pair, _mask(run), View(scores, "hst"), scale=scale, share=share)
    softmax(run, scores, scores, 2, attention=True)
    multiply(run, View(scores, "hsk"), View(value, "hkd"), None, View(run.y, "hsd"), share=share)


def _multi_head(run: Run) -> None:
    p, weights = run.p, run.case.weights
    head = (p.num_heads, p.embed_dim // p.num_heads)

    def project(name: str, x: Buffer, scale: float = 1.0) -> Buffer:
        y = View(_scratch(run, x.layout.channels, *head), "shd")
        weight, bias = f"{name}_weight_data", f"{name}_bias_data"
        matrix = constant(run, weight, weights[weight].reshape(*head, -1), "hdk", y)
        offsets = constant(run, bias, weights[bias].reshape(head), "hd", y)
        multiply(run, View(x, "sk"), matrix, offsets, y, scale=scale, c_scale=scale)
        return y.buffer

    q, k, v = sources(p, run.inputs)
    query, key, value = project("q", q, p.scale), project("k", k), project("v", v)
    queries = query.layout.channels
    scores = _scratch(run, queries, p.num_heads, key.layout.channels)
    multiply(run, View(query, "shk"), View(key, "thk"), _mask(run), View(scores, "sht"))
    softmax(run, scores, scores, 2, attention=True)
    mixed = _scratch(run, queries, *head)
    multiply(run, View(scores, "shk"), View(value, "khd"), None, View(mixed, "shd"))
    y = View(run.y, "sn")
    matrix = constant(run, "out_weight_data", weights["out_weight_data"], "nk", y)
    bias = constant(run, "out_bias_data", weights["out_bias_data"], "n", y)
    multiply(run, View(mixed, "sk", (queries, p.embed_dim)), matrix, bias, y)


def _rotary(run: Run) -> None:
    x, cosines, sines = run.packed(run.x, run.y.layout.pack), *run.inputs[1:]
    buffers = {"x": x, "cosines": cosines, "sines": sines, "y": run.y}
    run.launch("rotary", buffers, interleaved=run.p.interleaved)


LAUNCHES = {"SDPA": _sdpa, "MultiHeadAttention": _multi_head, "RotaryEmbed": _rotary}
