"""The parameters that several kernels take alike."""

from collections.abc import Sequence
from typing import Any

from workbench.layers.record import Params
from workbench.programs.convolution import Window

NO_ACTIVATION = Params({"activation_type": 0, "activation_params": ()})


def window_scalars(geometry: Sequence[Window]) -> dict[str, Any]:
    """Kernels work in three dimensions; the axes that a layer lacks have length 1."""
    scalars = {}
    for axis, window in zip("dhw", [*[Window(1, 1)] * 3, *geometry][-3:], strict=True):
        scalars[f"kernel_{axis}"], scalars[f"stride_{axis}"] = window.kernel, window.stride
        scalars[f"dilation_{axis}"], scalars[f"pad_{axis}"] = window.dilation, window.before
    return scalars


def activation_scalars(p: Params) -> dict[str, Any]:
    alpha, beta = (*p.activation_params, 0.0, 0.0)[:2]
    return {"activation": p.activation_type, "alpha": alpha, "beta": beta}
