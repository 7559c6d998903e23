"""Layers that apply a line of the table of operations to each element."""

import numpy as np

from workbench.backends.builtin.launches import cpu, gpu
from workbench.backends.builtin.run import Run
from workbench.layers.families.channelwise import ZERO_DEVIATION
from workbench.layers.families.elemwise import UNARY
from workbench.numerics.arrays import Array
from workbench.tensors.buffer import Buffer


def unary(run: Run, operation: str, alpha: float = 0.0, beta: float = 0.0) -> None:
    if cpu.streamed(run, operation, [run.x], run.y, alpha, beta):
        return
    if gpu.streamed(run, operation, [run.x, float(alpha), float(beta), float(beta)], run.y):
        return
    buffers = {"x": run.packed(run.x, run.y.layout.pack), "y": run.y}
    run.launch("unary", buffers, operation=operation, alpha=float(alpha), beta=float(beta))


def _channelwise(run: Run, operation: str, x: Buffer, b: Buffer, c: Buffer, y: Buffer) -> None:
    operands = {
        name: run.packed(each, y.layout.pack) for name, each in (("x", x), ("b", b), ("c", c))
    }
    run.launch("channelwise", {**operands, "y": y}, operation=operation)


def _scale(run: Run) -> None:
    channels, pack = run.y.layout.channels, run.y.layout.pack
    scale = (
        run.inputs[1] if len(run.inputs) > 1 else run.weight_or_zeros("scale_data", channels, pack)
    )
    bias = run.weight_or_zeros("bias_data", channels, pack)
    _channelwise(run, "mul_add" if run.p.bias_term else "mul", run.x, scale, bias, run.y)


def _weighted(run: Run, operation: str, *operands: Array, dtype: str | None = None) -> None:
    """One or two operands, each with one value or one for each channel."""
    channels, pack = run.y.layout.channels, run.y.layout.pack
    buffers = [
        run.constant("the weights", np.broadcast_to(values, channels), pack, dtype)
        for values in operands
    ]
    _channelwise(run, operation, run.x, buffers[0], buffers[-1], run.y)


def _batch_norm(run: Run) -> None:
    """The four weights fold into two, as they do when an engine loads a model."""
    weights = run.case.weights
    with np.errstate(all="ignore"):
        deviation = np.sqrt(weights.var_data + np.float32(run.p.eps))
        gain = weights.slope_data / np.where(deviation == 0, ZERO_DEVIATION, deviation)
        shift = weights.bias_data - weights.mean_data * gain
    _weighted(run, "mul_add", gain, shift, dtype="float32")


LAUNCHES = {
    "ReLU": lambda run: unary(run, "leaky_relu" if run.p.slope else "relu", run.p.slope),
    "TanH": lambda run: unary(run, "tanh"),
    "Sigmoid": lambda run: unary(run, "sigmoid"),
    "Swish": lambda run: unary(run, "silu"),
    "HardSigmoid": lambda run: unary(run, "hard_sigmoid", run.p.alpha, run.p.beta),
    "HardSwish": lambda run: unary(run, "hard_swish", run.p.alpha, run.p.beta),
    "Clip": lambda run: unary(run, "clamp", run.p.min, run.p.max),
    "ELU": lambda run: unary(run, "elu", run.p.alpha),
    "Mish": lambda run: unary(run, "mish"),
    "Softplus": lambda run: unary(run, "softplus"),
    "GELU": lambda run: unary(run, "fast_gelu" if run.p.fast_gelu else "gelu"),
    "Erf": lambda run: unary(run, "erf"),
    "Dropout": lambda run: unary(run, "mul", run.p.scale),
    "UnaryOp": lambda run: unary(run, UNARY[run.p.op_type]),
    "Cast": lambda run: unary(run, "identity"),
    "Scale": _scale,
    "Bias": lambda run: _weighted(run, "add", run.case.weights.bias_data),
    "PReLU": lambda run: _weighted(run, "leaky_relu", run.case.weights.slope_data),
    "BatchNorm": _batch_norm,
}
