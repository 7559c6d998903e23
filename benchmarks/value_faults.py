"""Faults that ordinary data hides: each shows only on some values, or only in a long sum.

Each kernel is numpy, in float32 with one store at the end. With no keywords it is correct.
"""

from dataclasses import dataclass
from functools import partial

import numpy as np
from scipy import special

import workbench as wb
from benchmarks.faults import PRECISIONS

F = np.float32
STORAGE = {"fp32": "float32", "fp16s": "float16", "fp16a": "float16", "bf16s": "bfloat16"}


def shares(x, axis=-1, top=np.max, padding=0, guard=False):
    peak = top(x, axis, keepdims=True)
    powers = np.exp(x - (np.where(peak == -np.inf, 0, peak) if guard else peak))
    total = powers.sum(axis, keepdims=True) + (padding * np.exp(-peak) if padding else 0)
    return powers / (np.where(total == 0, 1, total) if guard else total)


def no_maximum(x, axis, keepdims):
    return F(0)


def from_zero(x, axis, keepdims):
    return x.max(axis, keepdims=True, initial=0)


def less_the_last(x, axis, keepdims):
    return np.delete(x, -1, axis).max(axis, keepdims=True)


def of_all_rows(x, axis, keepdims):
    return x.max()


def softmax(case, **slip):
    return shares(case.inputs[0], case.params.axis, **slip)


def sdpa(case, guard=True, **slip):
    q, k, v, *mask = case.inputs
    scores = q @ k.swapaxes(1, 2) * F(q.shape[2] ** -0.5) + sum(mask)
    return shares(scores, guard=guard, **slip) @ v


def multi_head(case, **slip):
    (x,), p, w = case.inputs, case.params, case.weights

    def project(name, rows):
        return rows @ w[f"{name}_weight_data"].T + w[f"{name}_bias_data"]

    q, k, v = (project(n, x).reshape(len(x), p.num_heads, -1).swapaxes(0, 1) for n in "qkv")
    heads = shares(q @ k.swapaxes(1, 2) * F(p.scale), **slip) @ v
    return project("out", heads.swapaxes(0, 1).reshape(len(x), -1))


def log_sum_exp(case, top=np.max):
    peak = top(case.inputs[0], 1, keepdims=True)
    return (np.log(np.exp(case.inputs[0] - peak).sum(1, keepdims=True)) + peak)[:, 0]


def every_lane(squares):
    return squares.sum(1, keepdims=True)


def half_the_lanes_twice(squares):
    return 2 * squares.reshape(len(squares), -1, 8)[..., :4].sum((1, 2))[:, None]


def norm(case, eps=None, padding=0, total=every_lane, one_pass=False, outside=False, centred=True):
    (x,), p, w = case.inputs, case.params, case.weights
    rows = x.reshape(p.get("group", len(x)), -1)
    count, eps = rows.shape[1], F(p.eps if eps is None else eps)
    mean = rows.mean(1, keepdims=True) * (centred and case.layer != "RMSNorm")
    variance = (total((rows - mean) ** 2) + padding * mean * mean) / count
    if one_pass:
        variance = np.maximum(total(rows * rows) / count - mean * mean, 0)
    y = (rows - mean) / (np.sqrt(variance) + eps if outside else np.sqrt(variance + eps))
    spread = (-1,) if "affine_size" in p else (-1, 1, 1)
    gamma, beta = (np.reshape(w.get(name, F(0)), spread) for name in ("gamma_data", "beta_data"))
    return y.reshape(x.shape) * gamma + beta


def batch_norm(case, eps=None):
    slope, mean, variance, bias = (w[:, None, None] for w in case.weights.values())
    deviation = np.sqrt(variance + F(case.params.eps if eps is None else eps))
    return (case.inputs[0] - mean) * (slope / deviation) + bias


def pointwise(right):
    return lambda case, formula=right: formula(*case.inputs)


def dense(case, top=6):
    return np.clip(case.weights["weight_data"] @ case.inputs[0], 0, top)


def lrn(case, bias=None):
    (x,), p = case.inputs, case.params
    squares = np.pad(x * x, [(2, 2), (0, 0), (0, 0)])
    sums = sum(squares[i : i + len(x)] for i in range(5))
    return x * (F(p.bias if bias is None else bias) + F(p.alpha / 5) * sums) ** F(-p.beta)


def global_maximum(case, top=np.max):
    return top(case.inputs[0].reshape(len(case.inputs[0]), -1), 1, keepdims=True)[:, 0]


@dataclass(frozen=True)
class ValueFault:
    name: str
    kind: str
    case: object
    function: object
    slip: dict
    precisions: tuple = PRECISIONS
    verdicts: tuple = ("fail",)

    def kernel(self, mended=False):
        function = partial(self.function, **{} if mended else self.slip)

        def kernel(case, options):
            with np.errstate(all="ignore"):
                return wb.round_to(function(case), STORAGE[options.precision])

        return wb.backend(kernel, isolate=False)

    def check(self, kernel, precision, **settings):
        return wb.check(self.case, kernel, precision=precision, **settings)


def fault(name, kind, case, function, precisions=PRECISIONS, **slip):
    return ValueFault(f"{case.layer}: {name}", kind, case, function, slip, precisions)


def formula(name, layer, right, wrong, **params):
    return fault(
        name, "formula", wb.case(layer, (8, 5, 7), **params), pointwise(right), formula=wrong
    )


SOFTMAX = wb.case("Softmax", (3, 5, 77), axis=2)
SDPA = wb.case("SDPA", (2, 8, 32), (2, 61, 32), (2, 61, 16))
MASKED = wb.case("SDPA", *SDPA.input_shapes, (8, 61), attn_mask=1)
MULTI_HEAD = wb.case("MultiHeadAttention", (12, 32), embed_dim=32, num_heads=2)
LOG_SUM_EXP = wb.case("Reduction", (8, 50), operation=10, reduce_all=0, axes=[1])
RMS = wb.case("RMSNorm", (8, 4096), eps=1e-6)
LAYER = wb.case("LayerNorm", (6, 781), eps=1e-5)
GROUP = wb.case("GroupNorm", (16, 12, 12), group=4, eps=1e-5)
INSTANCE = wb.case("InstanceNorm", (8, 15, 15), eps=1e-5)
GLOBAL = wb.case("Pooling", (8, 20, 20), global_pooling=1)
DENSE = wb.case("InnerProduct", (8,), num_output=24, activation_type=3, activation_params=(0, 6))

VALUE_FAULTS = [
    fault("no maximum", "formula", SOFTMAX, softmax, top=no_maximum),
    fault("the maximum starts from zero", "formula", SOFTMAX, softmax, top=from_zero),
    fault("the maximum misses the last element", "term", SOFTMAX, softmax, top=less_the_last),
    fault("all rows share one maximum", "formula", SOFTMAX, softmax, top=of_all_rows),
    fault("no maximum", "formula", SDPA, sdpa, top=no_maximum),
    fault("one key of padding is not masked", "term", SDPA, sdpa, padding=1),
    fault("a fully masked row gives NaN", "formula", MASKED, sdpa, guard=False),
    fault("no maximum", "formula", MULTI_HEAD, multi_head, top=no_maximum),
    fault("no maximum", "formula", LOG_SUM_EXP, log_sum_exp, top=no_maximum),
    fault("no eps", "formula", RMS, norm, eps=0),
    fault("eps is 1e-5, not 1e-6", "formula", RMS, norm, eps=1e-5),
    fault("half the lanes are summed twice", "scale", RMS, norm, total=half_the_lanes_twice),
    fault("no eps", "formula", GROUP, norm, eps=0),
    fault("eps is 1e-6, not 1e-5", "formula", INSTANCE, norm, eps=1e-6),
    fault("eps is outside the root", "formula", LAYER, norm, outside=True),
    fault("the mean is not subtracted", "formula", LAYER, norm, centred=False),
    fault("padding in the variance", "term", LAYER, norm, padding=243),
    fault("padding in the variance", "term", INSTANCE, norm, padding=31),
    # In 16 bits, a stored mean loses as much as this does.
    fault("a variance in one pass", "formula", LAYER, norm, ("fp32",), one_pass=True),
    fault("no eps", "formula", wb.case("BatchNorm", (16, 5, 7), eps=1e-5), batch_norm, eps=0),
    fault("no bias", "formula", wb.case("LRN", (16, 5, 7), bias=1e-4), lrn, bias=0),
    fault("the maximum starts from zero", "formula", GLOBAL, global_maximum, top=from_zero),
    fault("the maximum misses the last element", "term", GLOBAL, global_maximum, top=less_the_last),
    fault("ReLU6 does not clamp", "formula", DENSE, dense, top=np.inf),
    formula("a clamp at 6", "ReLU", lambda x: np.maximum(x, 0), lambda x: np.clip(x, 0, 6)),
    formula("inf / inf", "Sigmoid", special.expit, lambda x: np.exp(x) / (1 + np.exp(x))),
    formula("inf / inf", "TanH", np.tanh, lambda x: np.sinh(x) / np.cosh(x)),
    formula(
        "exp overflows", "Softplus", lambda x: np.logaddexp(x, 0), lambda x: np.log1p(np.exp(x))
    ),
    formula(
        "no clamp",
        "HardSwish",
        lambda x: x * np.clip(x * F(0.2) + F(0.5), 0, 1),
        lambda x: x * (x * F(0.2) + F(0.5)),
    ),
    formula(
        "a clamped argument", "UnaryOp", np.sin, lambda x: np.sin(np.clip(x, -4, 4)), op_type=9
    ),
]
