"""Correct implementations that share nothing with the kernels or the references.

They sum in other orders, with and without FMA, and round as a real kernel would.
"""

import ml_dtypes
import numpy as np

import workbench as wb

ORDERS = ("forward", "backward", "pairwise", "four chains", "sorted")


def _rounder(dtype):
    return lambda values: np.asarray(values).astype(dtype).astype(np.float64)


def _sum(products, order, fused, rounded):
    """Along the first axis. Each product is exact in float64, as it is inside an FMA."""
    terms = products if fused and order != "pairwise" else rounded(products)
    if order == "backward":
        terms = terms[::-1]
    if order == "sorted":
        terms = np.sort(terms, axis=0)
    if order == "pairwise":
        while len(terms) > 1:
            half = len(terms) // 2
            terms = np.concatenate(
                [rounded(terms[:half] + terms[half : 2 * half]), terms[2 * half :]]
            )
        return terms[0]
    if order == "four chains" and len(terms) >= 4:
        chains = [_sum(terms[i::4], "forward", fused, rounded) for i in range(4)]
        return _sum(np.array(chains), "pairwise", fused, rounded)
    total = np.zeros(terms.shape[1:])
    for term in terms:
        total = rounded(total + term)
    return total


def _windows(x, p, fill):
    """(taps, channels, h, w), for explicit pads."""
    x = np.pad(
        x, [(0, 0), (p.pad_top, p.pad_bottom), (p.pad_left, p.pad_right)], constant_values=fill
    )
    view = np.lib.stride_tricks.sliding_window_view(x, (p.kernel_h, p.kernel_w), (1, 2))
    view = view[:, :: p.stride_h, :: p.stride_w]
    return np.moveaxis(view.reshape(*view.shape[:3], -1), -1, 0)


def implementation(order, fused):
    """A kernel for 2-D convolutions, Pooling (pad_mode=1), Softmax, Scale, ReLU and TanH."""

    def kernel(case, options):
        rounded = _rounder(np.float16 if options.precision == "fp16a" else np.float32)
        storage = {"fp32": np.float32, "bf16s": ml_dtypes.bfloat16}.get(
            options.precision, np.float16
        )
        with np.errstate(all="ignore"):
            y = _LAYERS[case.layer](
                case.params,
                case.inputs[0].astype(np.float64),
                {name: w.astype(np.float64) for name, w in case.weights.items()},
                lambda products: _sum(products, order, fused, rounded),
                rounded,
            )
            return y.astype(np.float32).astype(storage).astype(np.float32)

    kernel.__name__ = f"{order}{', fused' * fused}"
    return kernel


def _convolution(p, x, weights, total, rounded):
    taps, w = _windows(x, p, 0), weights["weight_data"]
    w = np.moveaxis(w.reshape(*w.shape[:2], -1), -1, 0)[..., None, None]  # (taps, out, in, 1, 1)
    products = taps * w[:, :, 0] if "group" in p else np.moveaxis(taps[:, None] * w, 2, 0)
    products = products.reshape(-1, *products.shape[-3:])
    if p.bias_term:
        bias = np.broadcast_to(weights["bias_data"][:, None, None], products.shape[1:])
        products = np.concatenate([bias[None], products])
    y = total(products)
    return np.maximum(y, 0) if p.activation_type == 1 else y


def _pooling(p, x, weights, total, rounded):
    if p.global_pooling:
        return rounded(total(x.reshape(len(x), -1).T) * rounded(1 / x[0].size))
    if p.pooling_type == 0:
        return _windows(x, p, -np.inf).max(0)
    return rounded(total(_windows(x, p, 0)) / _windows(np.ones_like(x), p, 0).sum(0))


def _softmax(p, x, weights, total, rounded):
    x = np.moveaxis(x, p.axis, 0)
    powers = rounded(np.exp(rounded(x - x.max(0))))
    return np.moveaxis(rounded(powers * rounded(1 / total(powers))), 0, p.axis)


def _scale(p, x, weights, total, rounded):
    scale, bias = (weights[name][:, None, None] for name in ("scale_data", "bias_data"))
    return total(np.array([x * scale, np.broadcast_to(bias, x.shape)]))


def _tanh(p, x, weights, total, rounded):
    decay = rounded(np.exp(-2 * np.abs(x)))
    return np.copysign(rounded(rounded(1 - decay) / rounded(1 + decay)), x)


_LAYERS = {
    "Convolution": _convolution,
    "ConvolutionDepthWise": _convolution,
    "Pooling": _pooling,
    "Softmax": _softmax,
    "Scale": _scale,
    "ReLU": lambda p, x, weights, total, rounded: np.where(x < 0, rounded(x * rounded(p.slope)), x),
    "TanH": _tanh,
}


def cases():
    return [
        wb.case("Convolution", (3, 6, 7), num_output=8, kernel_w=3, pad_left=1, bias_term=1),
        wb.case("Convolution", (256, 4, 4), num_output=4, kernel_w=3, bias_term=1),
        wb.case("Convolution", (40, 3, 3), num_output=6, kernel_w=1, activation_type=1),
        wb.case(
            "ConvolutionDepthWise",
            (8, 7, 7),
            num_output=8,
            group=8,
            kernel_w=5,
            stride_w=2,
            pad_left=2,
        ),
        wb.case("Pooling", (4, 7, 7), pooling_type=1, kernel_w=3, pad_left=1, pad_mode=1),
        wb.case("Pooling", (4, 6, 6), kernel_w=2, stride_w=2, pad_mode=1),
        wb.case("Pooling", (4, 30, 30), pooling_type=1, global_pooling=1),
        wb.case("Softmax", (12, 3, 5)),
        wb.case("Softmax", (3, 200), axis=1),
        wb.case("Scale", (8, 3, 5), bias_term=1),
        wb.case("ReLU", (8, 3, 5), slope=0.1),
        wb.case("TanH", (8, 5, 7)),
    ]
