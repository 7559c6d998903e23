"""Layers that apply a line of the table of operations to each element."""

from workbench.backends.run import Run
from workbench.tensors.buffer import Buffer


def unary(run: Run, operation: str, alpha: float = 0.0, beta: float = 0.0) -> None:
    buffers = {"x": run.packed(run.x, run.y.layout.pack), "y": run.y}
    run.launch("unary", buffers, operation=operation, alpha=float(alpha), beta=float(beta))


def channelwise(run: Run, operation: str, x: Buffer, b: Buffer, c: Buffer, y: Buffer) -> None:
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
    channelwise(run, "mul_add" if run.p.bias_term else "mul", run.x, scale, bias, run.y)


LAUNCHES = {
    "ReLU": lambda run: unary(run, "leaky_relu" if run.p.slope else "relu", run.p.slope),
    "TanH": lambda run: unary(run, "tanh"),
    "Scale": _scale,
}
