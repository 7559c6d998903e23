"""`case`, for a layer's name or for a function."""

import inspect
from typing import Any

from workbench.testcases.case import Case
from workbench.testcases.case import case as layer_case
from workbench.testcases.function_case import function_case


def case(layer: Any, /, *inputs: Any, **keywords: Any) -> Case:
    """What a kernel is checked on: your own reference and its arguments, or a built-in layer.

    `wb.case(reference, x, w, eps=1e-5)` takes a numpy or PyTorch function, or a module. A tensor is
    an example array, a shape (a tuple) or a `wb.tensor`. `sizes` gives the lengths of named axes,
    and `such_that` is a function of them that must hold when a check resizes them.

    `wb.case("Convolution", (16, 9, 7), num_output=24, kernel_w=3)` takes ncnn's parameter names.
    `reference` is your own numpy function for the layer, and lets its name be any.

    Shapes, and weights that are not given, are filled from `seed` by `data`: a generator's name, or
    a function of (rng, shape). For a layer it may be a tuple of these, one for each input.
    """
    return (function_case if callable(layer) else layer_case)(layer, *inputs, **keywords)


case.__signature__ = inspect.signature(layer_case)  # type: ignore[attr-defined]
