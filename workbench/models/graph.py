"""A network: nodes in running order, joined by named blobs."""

from __future__ import annotations

import os
import zlib
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from workbench.errors import KernelError, WorkbenchError, known_names, require
from workbench.files.paths import check_replaceable
from workbench.layers import registry
from workbench.layers.record import Params
from workbench.numerics.arrays import Array, Shape, checked_shape
from workbench.testcases.case import Case, resolved

INPUT = "Input"
# The bits of ncnn's parameter 31 that turn a 16-bit precision off for one layer.
NO_FP16_ARITHMETIC, NO_FP16_STORAGE, NO_BF16 = 1, 2, 4
FP32_MASK = NO_FP16_ARITHMETIC | NO_FP16_STORAGE | NO_BF16

Outputs = Sequence[Array]


@dataclass(frozen=True)
class Work:
    """A node as cases, such as one for each item of a batch, and how their outputs make its own."""

    cases: Sequence[Case]
    assemble: Callable[[Sequence[Outputs]], Outputs] = lambda outputs: outputs[0]


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Node:
    """One of our layers. A subclass may stand for an operator that we have no layer for."""

    name: str
    layer: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    where: str  # the file, and the line if it has lines
    params: Mapping[str, Any] = field(default_factory=dict)
    weights: Mapping[str, Array] = field(default_factory=dict)
    mask: int = 0
    from_ncnn: ClassVar[bool] = True

    @property
    def label(self) -> str:
        """What its user calls it."""
        return self.name

    @property
    def is_quantized(self) -> bool:
        """In the model's own file."""
        return any(w.dtype == np.int8 for w in self.weights.values())

    @property
    def matrices(self) -> dict[str, int]:
        """The float weights that it multiplies its first input by, each with its axis of outputs."""
        is_by_column = self.layer == "Gemm" and not self.params.get("transB")
        return {
            name: -1 if is_by_column and name == "B_data" else 0
            for name, w in self.weights.items()
            if (name.endswith("weight_data") or name == "B_data")
            and w.ndim > 1
            and w.dtype.kind == "f"
            and self.inputs
        }

    @property
    def input_channels(self) -> int:
        """The axis of that input which it sums over."""
        return 0 if "onvolution" in self.layer else -1

    def dequantized(self, output: Array, blobs: Mapping[str, Array]) -> Array:
        """The values that its output stands for, if it is integers with a known scale."""
        return output

    def quantized(self, values: Array, output: Array, blobs: Mapping[str, Array]) -> Array:
        """The reverse: an output like that one, which stands for these values."""
        return values

    @property
    def stored_weights(self) -> list[Array]:
        """Those that take the storage format: not int8 weights or their scales."""
        if not self.weights:
            return []
        record = registry.record(self.layer)
        specs = record.weights(record.resolve(self.params))
        return [
            w for name, w in self.weights.items() if specs[name].narrowed and w.dtype.kind == "f"
        ]

    def shapes(self, shapes: Sequence[Shape]) -> list[Shape]:
        return list(shapes) if self.layer == INPUT else _fitted(self.layer, self.params, shapes)[1]

    def work(self, operands: Outputs) -> Work | None:
        """None if the node is not made of our layers: then `evaluate` computes it."""
        if self.layer == INPUT:
            return None
        return Work([borrowing(self.layer, operands, self.weights, **self.params)])

    def evaluate(
        self, operands: Outputs, store: Callable[[Array], Array], only_weights: bool = False
    ) -> Outputs:
        """The outputs, with `store` applied to every float that goes in or out, or to the weights."""
        return operands

    def case(self, operands: Outputs) -> Case:
        work = self.work(operands)
        return work.cases[0] if work else borrowing("Noop", operands, {})

    @contextmanager
    def located(self) -> Iterator[None]:
        """Errors inside name the file and the layer."""
        try:
            yield
        except KernelError:
            raise
        except WorkbenchError as error:
            raise WorkbenchError(f"{self.where}, {self.layer} {self.name!r}: {error}") from None

    def __repr__(self) -> str:
        return f"<{self.layer} {self.name!r}>"


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Graph:
    """A model. Make one with `load_model`."""

    name: str
    nodes: tuple[Node, ...]
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    files: tuple[Path, ...]  # that it came from, or that go with those

    noise: float = 0.0  # the relative error of its exact run, where that is not in float64

    suffix: ClassVar[str]
    converters_clamp: ClassVar[bool] = False  # a constant that 16 bits cannot hold

    @cached_property
    def by_name(self) -> dict[str, Node]:
        return {node.name: node for node in self.nodes}

    @cached_property
    def fingerprint(self) -> str:
        """Of the whole file, whatever the outputs."""
        return f"{zlib.crc32(self.weight_bytes(), zlib.crc32(self.text(()).encode())):08x}"

    def node(self, name: str) -> Node:
        if name not in self.by_name:
            known_names("layer name", [name], self.by_name)
        return self.by_name[name]

    @cached_property
    def dead_after(self) -> dict[str, list[str]]:
        """For each node's name, the blobs that nothing needs once it has run."""
        last = {blob: node.name for node in self.nodes for blob in (*node.inputs, *node.outputs)}
        dead: dict[str, list[str]] = {node.name: [] for node in self.nodes}
        for blob, name in last.items():
            if blob not in self.outputs:
                dead[name].append(blob)
        return dead

    def fed(self, name: str, values: Array) -> Array:
        """An input in the type that the model takes. A shape that cannot fit is refused."""
        checked_shape(f"input {name!r}", values.shape)
        with np.errstate(over="ignore"):
            return values.astype(np.float32)

    def fitted(self, sample: dict[str, Array]) -> dict[str, Array]:
        """All the inputs, as the model takes them. Shapes that do not fit together are refused."""
        return sample

    def channels_first(self, values: Array) -> Array:
        return values

    def batched(self, shape: Shape) -> Shape:
        """A blob's shape as (n, c, h, w) or (n, c, d, h, w), for layouts that go by those names."""
        return (1, *shape, 1, 1)[: max(4, len(shape) + 1)]

    def text(self, keep: Collection[str]) -> str:
        """For an engine that runs it whole: the graph, with these layers in fp32."""
        raise NotImplementedError

    def weight_bytes(self) -> bytes:
        raise NotImplementedError

    def destinations(self, path: Path) -> dict[Path, Callable[[Path], object]]:
        """The files that `save` writes, each with a test for one that an earlier save left."""
        raise NotImplementedError

    def check_destination(self, path: Path) -> None:
        require(path.suffix == self.suffix, f"{path}: this model is saved as a {self.suffix} file.")
        for each, is_earlier in self.destinations(path).items():
            require(
                Path(os.path.realpath(each)) not in self.files
                and not (
                    each.exists() and any(x.exists() and x.samefile(each) for x in self.files)
                ),
                f"{each} belongs to the model that was loaded. Choose another name.",
            )
            check_replaceable(each, "from an earlier save of this model or of a plan", is_earlier)

    def save(self, path: Path, keep: Collection[str]) -> None:
        raise NotImplementedError

    def __repr__(self) -> str:
        return (
            f"<Model {self.name}: {len(self.nodes)} layers,"
            f" {', '.join(self.inputs)} -> {', '.join(self.outputs)}>"
        )


def needed(nodes: Sequence[Node], outputs: Sequence[str]) -> tuple[Node, ...]:
    """The nodes that the outputs depend on."""
    wanted, kept = set(outputs), []
    for node in reversed(nodes):
        if wanted.intersection(node.outputs):
            wanted.update(node.inputs)
            kept.append(node)
    return tuple(reversed(kept))


def borrowing(layer: str, inputs: Outputs, weights: Mapping[str, Array], /, **params: Any) -> Case:
    """A case that shares these arrays, where `case` would copy them. Weights have their shapes."""
    p, shapes = _fitted(layer, params, [x.shape for x in inputs])
    allowed = registry.record(layer).dtypes(p)
    dtype = inputs[0].dtype.name if inputs and inputs[0].dtype.name in allowed else allowed[0]
    given = {name: p[name] for name in params} | ({} if dtype == allowed[0] else {"dtype": dtype})
    empty = Case(
        layer=layer,
        params=p,
        inputs=(),
        weights=Params({}),
        output_shapes=tuple(shapes),
        dtype=dtype,
        strides=(None,) * len(inputs),
        reference=None,
        given=given,
    )
    return empty.holding([x.view() for x in inputs], {k: w.view() for k, w in weights.items()})


def _fitted(
    layer: str, params: Mapping[str, Any], shapes: Sequence[Shape]
) -> tuple[Params, list[Shape]]:
    record = registry.record(layer)
    p = resolved(record, params, shapes)
    return p, [checked_shape("the output", shape) for shape in record.shapes(p, shapes)]
