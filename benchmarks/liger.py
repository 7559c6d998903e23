"""Liger-Kernel's Triton kernels, forward and backward, each against a few lines of PyTorch.

It needs a GPU, and linkedin/Liger-Kernel on the path. Arguments pick jobs by name.
"""

import sys
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

import workbench as wb

DTYPES = ("float32", "bfloat16")
SIZES = {"B": 6, "N": 200, "H": 4, "G": 2, "S": 9, "C": 8}


def rms_norm(x, w):
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6) * w


def rope(q, k, cos, sin):
    def turned(x):
        a, b = x.chunk(2, -1)
        return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)

    return turned(q), turned(k)


def jsd(log_q, log_p):
    p, q = log_p.exp(), log_q.exp()
    log_m = ((p + q) / 2).log()
    return (p * (log_p - log_m) + q * (log_q - log_m)).sum() / (2 * len(p))


def poly_norm(x, w, b):
    return sum(rms_norm(x ** (3 - i), w[i]) for i in range(3)) + b


def jobs(dtype: str) -> Iterator[tuple[str, Any, Any, list[Any], list[str], list[int]]]:
    """Name, kernel, reference, arguments, the outputs' axes, and the arguments that get gradients."""
    from liger_kernel import ops

    t = partial(wb.tensor, dtype=dtype, device="cuda")
    x, w, p = t("B N"), t("N"), t("B N", domain=(1e-4, 1))
    log_p, angle = t("B N", domain=(-9, 0)), t("S 8", domain=(-1, 1))
    labels = wb.tensor("B", "int64", domain=(0, "N"), device="cuda")

    def doubled(table):
        return torch.cat([table, table], -1)[None]

    yield (
        "rms_norm",
        lambda x, w: ops.LigerRMSNormFunction.apply(x, w, 1e-6),
        rms_norm,
        [x, w],
        ["B N"],
        [0, 1],
    )
    yield (
        "fused_add_rms_norm",
        lambda x, r, w: ops.LigerFusedAddRMSNormFunction.apply(x, r, w, 1e-6),
        lambda x, r, w: (rms_norm(x + r, w), x + r),
        [x, x, w],
        ["B N", "B N"],
        [0, 1, 2],
    )
    yield (
        "layer_norm",
        lambda x, w, b: ops.LigerLayerNormFunction.apply(x, w, b, 1e-5),
        lambda x, w, b: F.layer_norm(x, w.shape, w, b),
        [x, w, w],
        ["B N"],
        [0, 1, 2],
    )
    yield (
        "group_norm",
        lambda x, w, b: ops.LigerGroupNormFunction.apply(x, w, b, len(w), 2, 1e-5),
        lambda x, w, b: F.group_norm(x, 2, w, b),
        [t("B C N"), t("C"), t("C")],
        ["B C N"],
        [0, 1, 2],
    )
    yield (
        "poly_norm",
        ops.LigerPolyNormFunction.apply,
        poly_norm,
        [x, t((3,)), t(())],
        ["B N"],
        [0, 1, 2],
    )
    yield (
        "dyt",
        ops.LigerDyTFunction.apply,
        lambda x, alpha, gamma, beta: torch.tanh(alpha * x) * gamma + beta,
        [t("B 200"), t((1,)), t("200"), t("200")],  # it tunes itself anew for each length
        ["B 200"],
        [0, 1, 2, 3],
    )
    yield "softmax", ops.LigerSoftmaxFunction.apply, lambda x: x.softmax(-1), [x], ["B N"], [0]
    yield (
        "swiglu",
        ops.LigerSiLUMulFunction.apply,
        lambda a, b: F.silu(a) * b,
        [x, x],
        ["B N"],
        [0, 1],
    )
    yield (
        "geglu",
        ops.LigerGELUMulFunction.apply,
        lambda a, b: F.gelu(a, approximate="tanh") * b,
        [x, x],
        ["B N"],
        [0, 1],
    )
    yield (
        "relu_squared",
        ops.LigerReLUSquaredFunction.apply,
        lambda x: F.relu(x) ** 2,
        [x],
        ["B N"],
        [0],
    )
    yield (
        "rope",
        lambda q, k, cos, sin: ops.LigerRopeFunction.apply(q, k, doubled(cos), doubled(sin)),
        rope,
        [t("B H S 16"), t("B G S 16"), angle, angle],
        ["B H S 16", "B G S 16"],
        [0, 1],
    )
    yield (
        "cross_entropy",
        lambda x, labels: ops.LigerCrossEntropyFunction.apply(x, labels, None)[0],
        lambda x, labels: F.cross_entropy(x, labels),
        [x, labels],
        [""],
        [0],
    )
    yield (
        "kl_div",
        ops.LigerKLDivLossFunction.apply,
        lambda log_q, p: F.kl_div(log_q, p, reduction="batchmean"),
        [log_p, p],
        [""],
        [0],
    )
    yield "jsd", ops.LigerJSDFunction.apply, jsd, [log_p, log_p], [""], [0]
    yield (
        "tvd",
        ops.LigerTVDLossFunction.apply,
        lambda p, q: (p - q).abs().sum() / (2 * len(p)),
        [p, p],
        [""],
        [0],
    )


def reports(names: list[str]) -> Iterator[tuple[str, Any]]:
    for dtype in DTYPES:
        for name, kernel, reference, args, outputs, wrt in jobs(dtype):
            if names and name not in names:
                continue
            sizes = {axis: SIZES[axis] for each in args for axis in each.axes if axis}
            yield (
                f"{name}, forward, {dtype}",
                wb.check(wb.case(reference, *args, sizes=sizes), kernel),
            )
            backward = partial(wb.gradient, wrt=wrt, outputs=len(outputs))
            upstream = [wb.tensor(axes, dtype, device="cuda") for axes in outputs]
            case = wb.case(backward(reference), *args, *upstream, sizes=sizes)
            yield f"{name}, backward, {dtype}", wb.check(case, backward(kernel))


if __name__ == "__main__":
    for title, report in reports(sys.argv[1:]):
        print(f"{title}: {report.verdict}", flush=True)
        if report.verdict != "pass" or report.refused:
            print(report, flush=True)
