"""Models from files and back, and the samples that they are fed."""

import os
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from workbench.errors import WorkbenchError, known_names, require, whole_number
from workbench.files.archives import ARCHIVES
from workbench.files.images import IMAGES
from workbench.files.kinds import SHAPED, kind_of
from workbench.files.paths import as_path, naming
from workbench.files.tensor_file import read_dump
from workbench.models.graph import Graph
from workbench.models.readers.mnn_model import read_mnn
from workbench.models.readers.ncnn_model import read_ncnn
from workbench.numerics.arrays import Array, as_array

Sample = dict[str, Array]


def load_model(
    path: Any, *, weights: Any = None, seed: int | None = None, outputs: Any = None
) -> Graph:
    """An ncnn .param with its .bin, an .onnx file, or a .mnn file for MNN to run.

    `weights` is the .bin, if it is not beside the .param. With `seed`, weights are random and no
    .bin is read. `outputs` names the blobs to stop at.
    """
    path = as_path("path", path)
    outputs = [outputs] if isinstance(outputs, str) else outputs
    require(
        outputs is None
        or (
            isinstance(outputs, list | tuple)
            and outputs
            and all(isinstance(name, str) for name in outputs)
        ),
        f"outputs={outputs!r} must be a list of blob names.",
    )
    outputs = outputs and list(dict.fromkeys(outputs))
    if path.suffix.lower() == ".onnx":
        require(
            weights is None and seed is None,
            "weights and seed are for .param files: ONNX has its own.",
        )
        try:
            from workbench.models.readers.onnx_model import read_onnx
        except ImportError as error:
            raise WorkbenchError(f"Reading ONNX needs `pip install onnx` ({error}).") from error
        return read_onnx(path, outputs)
    if path.suffix.lower() == ".mnn":
        require(weights is None and seed is None, "weights and seed are for .param files.")
        return read_mnn(path, outputs)
    require(
        path.suffix.lower() != ".bin", f"{path} holds weights. Pass the .param that goes with it."
    )
    require(
        path.suffix.lower() not in (*SHAPED, ".pb", ".h5", ".tflite", ".gguf", ".ort"),
        f"{path}: a {path.suffix} file is not read as a model. Convert it to .onnx or ncnn's .param.",
    )
    require(weights is None or seed is None, "Pass weights or seed, not both.")
    return read_ncnn(
        path,
        None if weights is None else as_path("weights", weights),
        None if seed is None else whole_number("seed", seed, 0),
        outputs,
    )


def is_module(model: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(model, torch.nn.Module)


def checked_model(model: Any) -> Graph:
    require(
        isinstance(model, Graph), f"model={repr(model)[:80]} is not a model: use wb.load_model()."
    )
    return model


def as_model(model: Any) -> Graph:
    return load_model(model) if isinstance(model, str | os.PathLike) else checked_model(model)


def has_several(inputs: Any) -> bool:
    """A list of samples, as opposed to one array written as nested lists."""
    kinds = (Mapping, str, os.PathLike)
    return isinstance(inputs, list | tuple) and all(
        isinstance(x, kinds) or getattr(x, "ndim", 0) for x in inputs
    )


def samples(model: Graph, inputs: Any) -> list[Sample]:
    """A sample maps names to arrays or files. A model with one input takes that alone."""
    given = inputs if has_several(inputs) else [inputs]
    require(given, "inputs is empty: give at least one sample.")
    return [_sample(model, each) for each in given]


def measurable(fed: list[Sample]) -> list[Sample]:
    for name in fed[0]:
        require(
            any(np.isfinite(sample[name]).any() or not sample[name].size for sample in fed),
            f"The input {name!r} is all NaN or infinite, so there is no error to measure.",
        )
    return fed


def holds_by_name(given: Any) -> bool:
    """It is a file that may hold a tensor for each of a model's inputs."""
    if not isinstance(given, str | os.PathLike):
        return False
    with naming(given):
        return kind_of(as_path("inputs", given)) in ARCHIVES


def _sample(model: Graph, given: Any) -> Sample:
    key_is_name = len(model.inputs) > 1 and holds_by_name(given)
    if not isinstance(given, Mapping):
        require(
            len(model.inputs) == 1 or key_is_name,
            f"inputs must map each of {list(model.inputs)} to an array.",
        )
        given = dict.fromkeys(model.inputs, given)
    known_names("input", given, model.inputs)
    sample = {}
    for name in model.inputs:
        require(given.get(name) is not None, f"{model.name} needs the input {name!r}.")
        values = given[name]
        if isinstance(values, str | os.PathLike):
            require(
                as_path(name, values).suffix.lower() not in IMAGES,
                f"{values} is an image. Pass wb.read_tensor(path, shape=, mean=, norm=) for it.",
            )
            key = name if key_is_name else None
            values = read_dump(as_path(name, values), key=key, usual_key=name)[0]
        sample[name] = model.fed(name, as_array(f"input {name!r}", values))
    return model.fitted(sample)
