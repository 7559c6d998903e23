"""Every layer record, found in the modules of `families`."""

import importlib
import pkgutil
from functools import cache

from workbench.errors import WorkbenchError, known_names
from workbench.layers import families
from workbench.layers.record import Layer

POST_PROCESSORS = ("PriorBox", "DetectionOutput", "YoloDetectionOutput", "Yolov3DetectionOutput")


@cache
def records() -> dict[str, Layer]:
    modules = (
        importlib.import_module(f"{families.__name__}.{module.name}")
        for module in pkgutil.iter_modules(families.__path__)
    )
    return {layer.name: layer for module in modules for layer in module.LAYERS}


def layer_names() -> list[str]:
    """The names of the built-in layers."""
    return sorted(records())


def record(name: str) -> Layer:
    if name in POST_PROCESSORS:
        raise WorkbenchError(f"{name} is a detection post-processor, which has no case.")
    known_names("layer", [name], layer_names())
    return records()[name]
