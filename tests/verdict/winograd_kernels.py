"""Winograd F(m, 3) convolutions in numpy, built from interpolation points by Toom-Cook."""

import ml_dtypes
import numpy as np

POINTS = {
    "F(2,3)": (0, 1, -1),
    "F(4,3)": (0, 1, -1, 2, -2),
    "F(4,3) at √2": (0, 0.5**0.5, -(0.5**0.5), 2**0.5, -(2**0.5)),  # ncnn's, which round less
    "F(6,3)": (0, 1, -1, 2, -2, 0.5, -0.5),
}
# For each precision: the type of intermediate stores, and of the arithmetic.
TYPES = {
    "fp32": (np.float32, np.float32),
    "fp16s": (np.float16, np.float32),
    "fp16a": (np.float16, np.float16),
    "bf16s": (ml_dtypes.bfloat16, np.float32),
}


def matrices(name):
    """The transforms of the input, the weights and the output. The last point is infinity."""
    points, tile = np.array(POINTS[name], float), len(POINTS[name]) - 1
    others = [np.delete(points, i) for i in range(len(points))]
    inputs = np.array([*([*np.poly(rest)[::-1], 0] for rest in others), np.poly(points)[::-1]])
    divisors = np.array([np.prod(point - rest) for point, rest in zip(points, others, strict=True)])
    weights = np.vstack([np.vander(points, 3, increasing=True) / divisors[:, None], [0, 0, 1]])
    outputs = np.vstack([np.vander(points, tile, increasing=True), np.eye(tile)[-1]]).T
    # As engines do, move the large factors of the points at 1/2 from the weights to the output.
    balance = np.array([*np.where(np.abs(points) == 0.5, 32, 1), 1])
    return inputs, weights / balance[:, None], outputs * balance


def product(a, b, arithmetic):
    """a @ b, rounded after each operation in float16."""
    a, b = a.astype(arithmetic), b.astype(arithmetic)
    if arithmetic == np.float32:
        return a @ b
    return sum(a[..., :, k, None] * b[..., None, k, :] for k in range(a.shape[-1]))


def convolve(x, weights, bias, pad, name, precision):
    storage, arithmetic = TYPES[precision]
    of_input, of_weights, of_output = matrices(name)
    tile = len(of_output)

    def transformed(matrix, tiles, arithmetic):
        return product(product(matrix, tiles, arithmetic), matrix.T, arithmetic)

    height, width = (n + 2 * pad - 2 for n in x.shape[1:])
    x = np.pad(x, [(0, 0), (pad, pad + -height % tile), (pad, pad + -width % tile)])
    tiles = np.lib.stride_tricks.sliding_window_view(x, (tile + 2,) * 2, (1, 2))[:, ::tile, ::tile]
    channels, rows, columns = tiles.shape[:3]
    v = transformed(of_input, tiles, arithmetic).astype(storage)
    u = transformed(of_weights, weights, np.float32).astype(storage)
    v = v.reshape(channels, rows * columns, tile + 2, tile + 2).transpose(2, 3, 0, 1)
    sums = product(u.transpose(2, 3, 0, 1), v, arithmetic).astype(storage)
    y = transformed(of_output, sums.transpose(2, 3, 0, 1), arithmetic)
    y = y.reshape(-1, rows, columns, tile, tile).swapaxes(2, 3).reshape(len(y), rows * tile, -1)
    y = y[:, :height, :width] + bias.astype(arithmetic)[:, None, None]
    return y.astype(storage).astype(np.float32)


def kernel(name, precision, fault=None):
    """A back end's function for 3x3 Convolution cases with a bias, and maybe a ReLU."""

    def winograd(case, options):
        weights, bias = case.weights["weight_data"].copy(), case.weights["bias_data"]
        if fault == "dropped term":
            weights[:, -1, 2, 1] = 0
        bias = bias * (fault != "missing bias")
        with np.errstate(all="ignore"):
            y = convolve(case.inputs[0], weights, bias, case.params.pad_left, name, precision)
            y = y * {"halved": 0.5, "5% too large": 1.05}.get(fault, 1)
            y = np.maximum(y, 0) if case.params.activation_type else y
            return y.astype(TYPES[precision][0]).astype(np.float32)

    return winograd
