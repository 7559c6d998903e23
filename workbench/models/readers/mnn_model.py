"""A .mnn file, which only MNN can look into or run."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

from workbench.backends.choose import NAMED, call
from workbench.backends.engines.mnn_engine import ends_of
from workbench.errors import Crashed, Unsupported, WorkbenchError, require
from workbench.files.paths import check_size, naming
from workbench.models.graph import Graph, Node
from workbench.numerics.arrays import Array, Shape

_MAX_BYTES = 2**31  # a flatbuffer's own limit


class Whole(Node):
    def work(self, *_: Any, **__: Any) -> NoReturn:
        raise WorkbenchError(
            'its layers are not read, so it only runs whole: wb.run_model(model, inputs, "mnn").'
            " To trace or plan it, load the .onnx that it came from."
        )

    shapes = evaluate = work


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class MnnModel(Graph):
    data: bytes
    declared: dict[str, tuple[Shape, str]]  # each input's shape, with -1 for any length, and type
    suffix = ".mnn"

    def fed(self, name: str, values: Array) -> Array:
        shape, dtype = self.declared[name]
        pairs = zip(shape, values.shape, strict=False)
        require(
            not shape or (len(shape) == values.ndim and all(d < 1 or d == n for d, n in pairs)),
            f"{self.name}: the input {name!r} has shape {values.shape}, but must be {shape}.",
        )
        if dtype == "float32":
            return super().fed(name, values)
        require(
            (values.astype(dtype) == values).all(),
            f"{self.name}: the input {name!r} has values that its type, {dtype}, cannot hold.",
        )
        return values.astype(dtype)

    def text(self, keep: Collection[str]) -> str:
        return ""

    def weight_bytes(self) -> bytes:
        return self.data


def read_mnn(path: Path, outputs: Sequence[str] | None) -> MnnModel:
    with naming(path):
        check_size(path, _MAX_BYTES)
        data = path.read_bytes()
        try:
            declared, names = call(NAMED["mnn"], partial(ends_of, path.resolve(), outputs or ()))[0]
        except Unsupported as reason:
            raise WorkbenchError(f"only MNN reads it, and {reason}.") from None
        except Crashed as crash:
            raise WorkbenchError(f"MNN cannot load it. {crash.log[-500:]}".strip()) from None
    ends: dict[str, Any] = {"inputs": tuple(declared), "outputs": tuple(names)}
    whole = Whole(name=path.name, layer="model", where=str(path), **ends)
    return MnnModel(
        name=path.name,
        files=(path.resolve(),),
        nodes=(whole,),
        data=data,
        declared=declared,
        **ends,
    )
