"""The ranges of a module's products' inputs, which fix their scales."""

from collections.abc import Iterator
from typing import Any

import torch

from workbench.models.modules.calls import (
    Call,
    array,
    called,
    calls,
    copied,
    named_leaves,
    submodules,
)
from workbench.models.modules.narrowing import (
    matrices,
)
from workbench.models.modules.watching import FIRST, Watch
from workbench.models.quantization import Quantization, shared_samples
from workbench.numerics.arrays import Array


def for_module(
    quantization: Quantization | None, module: torch.nn.Module, judged: list[Call], calibration: Any
) -> tuple[Quantization | None, tuple[str, ...]]:
    """With its scales, and any note on where they came from."""
    if quantization is None or calibration is None:
        return quantization, ()
    fed, single = calls(module, calibration, "calibration"), copied(module).float()
    products = {name: part for name, part in submodules(single).items() if matrices(part)}

    def inputs() -> Iterator[tuple[str, Array]]:
        for call in fed:
            with Watch().over(products) as visits:
                called(single, call, torch.float32)
            yield from ((x.name, x.inputs[FIRST]) for x in visits.values() if FIRST in x.inputs)

    def arrays(call: Call) -> list[Array]:
        return [array(x) for _, x in named_leaves((call.args, call.kwargs)) if torch.is_tensor(x)]

    return quantization.calibrated(inputs()), shared_samples(map(arrays, fed), map(arrays, judged))
