"""One sample, in the form that each of two models takes."""

import inspect
from collections.abc import Iterator
from typing import Any

import numpy as np

from workbench.errors import WorkbenchError, require
from workbench.models.graph import Graph
from workbench.models.load import Sample, as_model, is_module, measurable, samples
from workbench.models.readers.ncnn_model import NcnnModel


def with_sample(model: Any, inputs: Any) -> tuple[Graph, Sample]:
    one = "A diff takes one sample. For more data, pass a batch."
    if is_module(model):
        from workbench.models.modules.calls import calls
        from workbench.models.modules.recording import recorded

        call, *others = calls(model, inputs)
        require(not others, one)
        return recorded(model, call)
    model = as_model(model)
    sample, *more = measurable(samples(model, inputs))
    require(not more, one)
    return model, sample


def with_sample_of(model: Any, sample: Sample) -> tuple[Graph, Sample]:
    """Inputs go by name, or else in order. A batch axis may come or go, and channels may move."""
    model = model if is_module(model) else as_model(model)
    errors = []
    for variant in _variants(sample):
        try:
            return with_sample(model, _named_for(model, variant))
        except WorkbenchError as error:
            errors.append(error)
    # An ncnn model whose own layers do not fit together: the diff says at which.
    if isinstance(model, NcnnModel):
        named = _named_for(model, sample)
        return model, {
            name: model.fed(name, x[0] if x.ndim > 3 and len(x) == 1 else x)
            for name, x in named.items()
        }
    raise WorkbenchError(
        f"The converted model does not take the source's inputs. {errors[0]}"
        " Give it its own with converted_inputs=."
    )


def _named_for(model: Any, sample: Sample) -> Any:
    if is_module(model):
        keywords = inspect.signature(model.forward).parameters
        return sample if sample.keys() <= keywords.keys() else tuple(sample.values())
    if sample.keys() >= set(model.inputs):
        return {name: sample[name] for name in model.inputs}
    require(
        len(sample) == len(model.inputs),
        f"It has the inputs {list(model.inputs)}, and the source {list(sample)}.",
    )
    others = iter(x for name, x in sample.items() if name not in model.inputs)
    return {name: sample[name] if name in sample else next(others) for name in model.inputs}


def _variants(sample: Sample) -> Iterator[Sample]:
    batched = {name: x[None] for name, x in sample.items()}
    yield sample
    yield batched
    for each in (sample, batched):
        for axes in ((1, -1), (-1, 1)):
            if any(x.ndim == 4 for x in each.values()):
                yield {k: np.moveaxis(x, *axes) if x.ndim == 4 else x for k, x in each.items()}
