"""The norms' allowance admits every sound variance, and no other."""

import numpy as np
import pytest

import workbench as wb
from workbench.numerics.precision import FLOAT_PRECISIONS
from workbench.testcases.data import GENERATORS

# Each with the size of its groups.
NORMS = {
    "LayerNorm": ({"inputs": [(8, 96)], "eps": 1e-5}, 96),
    "InstanceNorm": ({"inputs": [(8, 5, 7)]}, 35),
    "GroupNorm": ({"inputs": [(12, 4, 4)], "group": 3}, 64),
    "RMSNorm": ({"inputs": [(8, 300)]}, 300),
}
CENTRED = ["LayerNorm", "InstanceNorm", "GroupNorm"]


def in_order(rows):
    return rows.cumsum(1, dtype=rows.dtype)[:, -1:] / rows.shape[1]


def two_pass(rows):
    mean = in_order(rows)
    return mean, in_order((rows - mean) ** 2)


def one_pass(rows):
    mean = rows.mean(1, keepdims=True)
    return mean, np.maximum((rows * rows).mean(1, keepdims=True) - mean * mean, 0)


def welford(rows):
    mean, squares = np.zeros_like(rows[:, :1]), np.zeros_like(rows[:, :1])
    for count, x in enumerate(rows.T[..., None], 1):
        step = x - mean
        mean = mean + step / count
        squares = squares + step * (x - mean)
    return mean, squares / rows.shape[1]


def last_square_dropped(rows):
    mean = in_order(rows)
    return mean, ((rows - mean)[:, :-1] ** 2).sum(1, keepdims=True) / rows.shape[1]


def checked(layer, moments, precision="fp32", data="uniform", folded=False, probe=True):
    keywords, size = NORMS[layer]
    keywords = dict(keywords)

    def kernel(case, options):
        dtype = np.float16 if options.precision == "fp16a" else np.float32
        x = case.inputs[0]
        rows = x.reshape(-1, size).astype(dtype)
        spread = (-1,) if "affine_size" in case.params else (-1, 1, 1)
        gamma = case.weights["gamma_data"].astype(dtype).reshape(spread)
        beta = case.weights.get("beta_data", np.zeros(1)).astype(dtype).reshape(spread)
        with np.errstate(all="ignore"):
            mean, variance = moments(rows)
            if layer == "RMSNorm":
                mean, variance = 0, variance + mean * mean
            gain = 1 / np.sqrt(variance + case.params.eps)
            y = rows * gain - mean * gain if folded else (rows - mean) * gain
            return (y.reshape(x.shape) * gamma + beta).astype(np.float32)

    case = wb.case(layer, *keywords.pop("inputs"), data=data, **keywords)
    return wb.check(
        case, wb.backend(kernel, isolate=False), pack=4, precision=precision, probe=probe
    )


@pytest.mark.parametrize("layer", CENTRED)
def test_a_one_pass_variance_fails_only_where_it_cancels(layer):
    assert checked(layer, one_pass, probe=False).verdict == "pass"
    assert checked(layer, one_pass, data="offset", probe=False).verdict == "fail"
    assert "in one pass" in checked(layer, one_pass).findings[0].message


@pytest.mark.parametrize("moments", [two_pass, welford])
@pytest.mark.parametrize("layer", CENTRED)
def test_a_sound_variance_never_fails(layer, moments):
    for data in GENERATORS:
        for precision in ("fp32", "bf16s", "fp16a"):
            for folded in (False, True):
                report = checked(layer, moments, precision, data, folded, probe=data == "uniform")
                assert report.verdict in ("pass", "warn"), report


@pytest.mark.parametrize("precision", FLOAT_PRECISIONS)
@pytest.mark.parametrize("layer", NORMS)
def test_one_square_missing_from_the_variance_fails(layer, precision):
    assert checked(layer, last_square_dropped, precision).verdict == "fail"


@pytest.mark.parametrize(
    ("layer", "shape", "params", "name"),
    [
        ("LayerNorm", (4, 5, 6), {"affine_size": 5}, "affine_size"),
        ("RMSNorm", (4, 6), {"eps": -1.0}, "eps"),
        ("InstanceNorm", (4, 5, 6), {"channels": 5}, "channels"),
        ("GroupNorm", (6, 5), {"group": 4}, "group"),
    ],
)
def test_what_does_not_fit_is_refused_by_name(layer, shape, params, name):
    with pytest.raises(wb.WorkbenchError, match=name):
        wb.case(layer, shape, **params)
