"""Saved results: a zip of one JSON document and one block of array bytes. docs/api.md has the format."""

import dataclasses
import io
import json
import os
import platform
import zipfile
import zlib
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from importlib import metadata
from typing import Any, ClassVar, NoReturn

import numpy as np

from workbench.backends.base import Backend, Job, Ran
from workbench.errors import Unsupported, WorkbenchError, require
from workbench.files.paths import as_path, check_replaceable, start_of, write_file
from workbench.layers.record import Params
from workbench.models.diffing.result import Diff, Pair
from workbench.models.plan import Plan
from workbench.models.quantization import Quantization
from workbench.models.trace import Maps, Row, Trace
from workbench.numerics.precision import Precision
from workbench.options import Options
from workbench.reports.overview import Overview, Tensors
from workbench.reports.report import UNSAVED, Finding, Report
from workbench.reports.results import Sweep
from workbench.testcases.case import Case
from workbench.testcases.function_case import FunctionCase, Slot
from workbench.testcases.literals import literal
from workbench.testcases.spec import Spec

FORMAT = 2
MAX_BYTES = 16 << 30  # unpacked
_MANIFEST, _ARRAYS = "workbench.json", "arrays.bin"
_PACKAGES = ("kernel-workbench", "numpy", "numba", "pyopencl", "ncnn", "onnx")


@dataclass(frozen=True, kw_only=True, eq=False)
class SavedBackend(Backend):
    """Names what ran, and runs nothing: a file never brings code with it."""

    isolate: bool = False
    spelling: str
    device: str | None = None
    is_record: ClassVar[bool] = True

    __eq__, __hash__ = object.__eq__, object.__hash__

    def execute(self, job: Job) -> NoReturn:
        raise Unsupported(f"{self.name} is only a record from a saved file")

    def source(self) -> str:
        return self.spelling


@dataclass(frozen=True)
class SavedFunction:
    """Stands where a case had a function of the user's own."""

    name: str

    @property
    def __name__(self) -> str:
        return self.name

    def __call__(self, *arguments: Any) -> NoReturn:
        raise WorkbenchError(
            f"the function {self.name} was not saved. Give it again with case.replace()."
        )


_RESULTS: tuple[type, ...] = (Case, FunctionCase, Report, Sweep, Trace, Plan, Diff)
_PARTS = (
    Spec,
    Slot,
    Options,
    Precision,
    Ran,
    Finding,
    Tensors,
    Overview,
    Row,
    Pair,
    Quantization,
    Maps,
    SavedBackend,
    SavedFunction,
)
_RECORDS = {kind.__name__: kind for kind in (*_RESULTS, *_PARTS)}


def save(result: Any, path: str | os.PathLike[str]) -> None:
    """Write a case, report, sweep, trace, plan or diff. An old file is replaced only by a whole new one."""
    require(
        isinstance(result, _RESULTS),
        f"save takes a case, report, sweep, trace, plan or diff, not {type(result).__name__}.",
    )
    path = as_path("path", path)
    # A zip has its first member's name at byte 30. A damaged result is known by its suffix.
    check_replaceable(
        path,
        "a saved result",
        lambda old: (
            old.resolve().suffix == ".wb" or start_of(old).startswith(_MANIFEST.encode(), 30)
        ),
    )
    encoder = _Encoder()
    root = encoder.encoded(result)
    document = {
        "format": FORMAT,
        "versions": getattr(result, "versions", None) or _versions(),
        "records": encoder.records,
        "result": root,
    }
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        archive.writestr(_MANIFEST, json.dumps(document, allow_nan=False))
        archive.writestr(_ARRAYS, encoder.arrays.getbuffer())
    write_file(path, packed.getvalue())


def load(path: str | os.PathLike[str]) -> Any:
    """What `save` wrote. It needs neither the device nor the kernel that made it."""
    try:
        with zipfile.ZipFile(as_path("path", path)) as archive:
            size = sum(each.file_size for each in archive.infolist())
            require(
                size <= MAX_BYTES,
                f"{path} unpacks to {size:,} bytes, over the limit of {MAX_BYTES:,}.",
            )
            document = json.loads(archive.read(_MANIFEST))
            require(
                document["format"] in range(1, FORMAT + 1),
                f"{path} has format {document['format']}, and this version reads up to {FORMAT}."
                " Upgrade the workbench.",
            )
            arrays = bytearray(archive.read(_ARRAYS))
        records: list[Any] = []
        for name, fields in document["records"]:
            values = {key: _decoded(value, records, arrays) for key, value in fields.items()}
            if _RECORDS[name] in _RESULTS and not issubclass(_RECORDS[name], Case):
                values["versions"] = document["versions"]
            records.append(_RECORDS[name](**values))
        result = _decoded(document["result"], records, arrays)
        if not isinstance(result, _RESULTS):
            raise ValueError("it holds no result")
        return result
    except OSError as error:
        raise WorkbenchError(f"Cannot read {path}: {error.strerror}.") from error
    except (
        zipfile.BadZipFile,
        zlib.error,
        EOFError,
        RuntimeError,
        OverflowError,
        LookupError,
        ValueError,
        TypeError,
        AttributeError,
    ) as error:
        raise WorkbenchError(f"{path} is not a saved result, or is damaged: {error}") from error


def _versions() -> dict[str, str]:
    versions = {"python": platform.python_version(), "platform": platform.platform()}
    for name in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return versions


class _Encoder:
    """A record that several others share is written once, and comes before them."""

    def __init__(self) -> None:
        self.records: list[Any] = []
        self.arrays = io.BytesIO()
        # It keeps each object alive, so that its id stays its own.
        self._seen: dict[int, tuple[Any, Any]] = {}

    def encoded(self, value: Any) -> Any:
        if isinstance(value, np.generic):
            value = value.item()
        if isinstance(value, float) and not np.isfinite(value):
            return {"float": str(value)}
        if value is None or isinstance(value, str | int | float):
            return value
        if isinstance(value, tuple | list):
            return [self.encoded(item) for item in value]
        if isinstance(value, Mapping):
            pairs = [self.encoded(pair) for pair in value.items()]
            return {"params" if isinstance(value, Params) else "dict": pairs}
        if id(value) not in self._seen:
            self._seen[id(value)] = (
                value,
                self._array(value) if isinstance(value, np.ndarray) else self._record(value),
            )
        return self._seen[id(value)][1]

    def _array(self, array: Any) -> Any:
        start = self.arrays.tell()
        self.arrays.write(array.tobytes() + bytes(-array.nbytes % 8))
        return {"array": [np.lib.format.dtype_to_descr(array.dtype), array.shape, start]}

    def _record(self, value: Any) -> Any:
        if isinstance(value, Backend) and not value.is_record:
            device = getattr(value, "device", None)
            value = SavedBackend(name=value.name, spelling=value.source(), device=device)
        elif callable(value):
            value = SavedFunction(literal(value))
        elif isinstance(value, Tensors):  # a comparison's has yet to make its budget
            value = Tensors(*(getattr(value, each.name) for each in dataclasses.fields(Tensors)))
        kind = type(value).__name__
        require(
            _RECORDS.get(kind) is type(value),
            f"{value!r} cannot be saved: use numbers, strings, tuples and arrays.",
        )
        assert dataclasses.is_dataclass(value)
        names = (each.name for each in dataclasses.fields(value) if each.metadata != UNSAVED)
        fields = {name: self.encoded(getattr(value, name)) for name in names}
        self.records.append([kind, fields])
        return {"record": len(self.records) - 1}


def _decoded(value: Any, records: list[Any], arrays: bytearray) -> Any:
    if isinstance(value, list):
        return tuple(_decoded(item, records, arrays) for item in value)
    if not isinstance(value, dict):
        return value
    ((kind, content),) = value.items()
    if kind == "array":
        description, shape, start = content
        dtype = np.lib.format.descr_to_dtype(
            [tuple(each) for each in description] if isinstance(description, list) else description
        )
        return np.frombuffer(arrays, dtype, int(np.prod(shape)), start).reshape(shape)
    if kind in ("dict", "params"):
        entries = dict(_decoded(content, records, arrays))
        return Params(entries) if kind == "params" else entries
    return float(content) if kind == "float" else records[content]
