"""A device's dumped blobs as the rounded side of a trace."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from workbench.errors import WorkbenchError, known_names, require
from workbench.files.kinds import SHAPED, kind_of
from workbench.files.paths import as_path, naming
from workbench.files.tensor_file import read_dump
from workbench.files.text_dump import Printed
from workbench.models import measure
from workbench.models.devices import Device, Seen, judged
from workbench.models.graph import INPUT, Graph, Node, Outputs
from workbench.models.load import Sample
from workbench.models.steps import EXACT, for_case, step, storage
from workbench.models.trace import percent
from workbench.numerics.arrays import Array, Shape
from workbench.options import Options
from workbench.reports.report import Report
from workbench.testcases.oracle import Oracle
from workbench.verdict.judge import lost_digits
from workbench.verdict.trial import Trial

# Without its inputs a layer has no limit. It is a suspect at this many times the emulated error.
_SUSPECT = 10
_LEAST_ERROR = 1e-5  # that float32 sums and usual approximations cause, and emulation leaves out


class Dumps(Device):
    """Files named after blobs. A blob that has none is emulated from the last that have."""

    name = "dumps"
    can_rerun = False

    def __init__(
        self, model: Graph, folder: Any, names: Any, dtype: Any, layout: str, pack: int
    ) -> None:
        self._model, self._folder = model, as_path("dumps", folder)
        self._reading = (dtype, layout, pack if layout == "ncnn" else 1)
        with naming(self._folder):
            paths = sorted(path for path in self._folder.iterdir() if path.is_file())
            self._files = _matched(paths, model, names)
        self._unused = [path.name for path in paths if path not in self._files.values()]
        self._known: dict[str, Printed | None] = dict.fromkeys(model.inputs)
        # The runs without dumps, for the blobs that are still live.
        self._emulated: dict[str, Array] = {}
        self._exact: dict[str, Array] = {}
        self._coarsest = 0.0
        self._unread: list[WorkbenchError] = []
        self._own: Outputs | None = None  # of the last layer: what it added, by its dump

    def inputs(self) -> Sample:
        for name in self._model.inputs:
            require(
                name in self._files and kind_of(self._files[name]) in SHAPED,
                f"Pass inputs: {self._folder} has no .npy file for {name!r} to give its shape.",
            )
        dtype = self._reading[0]
        stored = {
            name: read_dump(self._files[name], None, dtype, usual_key=name)[0]
            for name in self._model.inputs
        }
        require(
            self._reading[1] == "NCHW",
            f"Pass inputs: layout={self._reading[1]!r} needs their shapes.",
        )
        return stored

    def real(self, node: Node, operands: Outputs, options: Options) -> Seen:
        predicted = step(node, operands, options)
        outputs = [self._read(blob, y) for blob, y in zip(node.outputs, predicted, strict=True)]
        usual = self._usual_error(node, operands, options)
        has_inputs = all(blob in self._known for blob in node.inputs)
        self._own = None
        if not any(blob in self._files for blob in node.outputs):
            if has_inputs and node.layer == "Split":
                self._known |= dict.fromkeys(node.outputs, self._known[node.inputs[0]])
            return Seen(outputs)
        pairs = zip(step(node, operands, EXACT), outputs, strict=True)
        with np.errstate(invalid="ignore"):
            added = [y - x for x, y in pairs] if all(y.dtype.kind == "f" for y in outputs) else []
        self._own = added if has_inputs else None
        if report := self._verdict(node, operands, outputs, options):
            return judged(outputs, [report])
        error = measure.relative(
            measure.squared_error(predicted, outputs), measure.energy(predicted)
        )
        if error <= _SUSPECT * usual:
            return Seen(outputs)
        self._own = added
        finding = f"It is {percent(error)} off, where rounding costs about {percent(usual)}."
        if not has_inputs:
            finding += (
                " Its inputs were not dumped, so the fault may be in any layer since the last dump."
            )
        return Seen(outputs, "suspect", finding)

    def own(self, node: Node, operands: Outputs, options: Options) -> Outputs:
        if not self._own:
            return super().own(node, operands, options)
        exact = step(node, operands, EXACT)
        return [y + e if y.shape == e.shape else y for y, e in zip(exact, self._own, strict=True)]

    def _verdict(
        self, node: Node, operands: Outputs, outputs: Outputs, options: Options
    ) -> Report | None:
        """None unless the node is one case, and all that it read and wrote is known."""
        work = node.work(operands)
        if (
            not work
            or len(work.cases) > 1
            or not self._known.keys() >= {*node.inputs, *node.outputs}
        ):
            return None
        case = work.cases[0]
        # A node only ever reshapes its case's outputs.
        actual = tuple(y.reshape(s) for y, s in zip(outputs, case.output_shapes, strict=True))
        read, written = (
            [self._known[blob] for blob in each] for each in (node.inputs, node.outputs)
        )
        trial = Trial(case, for_case(case, options), None)
        # We did not round the operands. The device may have rounded each either way, or not at all.
        doubts = {i: x for i, x in enumerate(lost_digits(read, case.inputs)) if x is not None}
        trial.oracle = Oracle(
            trial.unrounded, trial.placement, doubts, lost_digits(written, actual)
        )
        return replace(trial.verdict_on(actual, {}), case=case, options=trial.options)

    def _usual_error(self, node: Node, operands: Outputs, options: Options) -> float:
        """What emulation, with no dumps, has lost by this layer."""
        for blobs, settings in ((self._exact, EXACT), (self._emulated, options)):
            given = operands if node.layer == INPUT else [blobs[blob] for blob in node.inputs]
            blobs.update(zip(node.outputs, step(node, given, settings), strict=True))
        exact, lossy = (
            [blobs[blob] for blob in node.outputs] for blobs in (self._exact, self._emulated)
        )
        for blob in self._model.dead_after[node.name]:
            del self._exact[blob], self._emulated[blob]
        error = measure.relative(measure.squared_error(exact, lossy), measure.energy(exact))
        return max(error, storage(options).roundoff / 2, self._coarsest, _LEAST_ERROR)

    def _read(self, blob: str, like: Array) -> Array:
        if blob not in self._files or not like.size:
            return like
        shape: Shape = like.shape or (1,)
        dtype, layout, pack = self._reading
        if layout not in ("NCHW", "ncnn"):
            shape = self._model.batched(shape)
        path = self._files[blob]
        try:
            if like.dtype.kind != "f" and kind_of(path) not in SHAPED:
                dtype = like.dtype.name
            values, printed = read_dump(path, shape, dtype, layout, pack, usual_key=blob)
        except WorkbenchError as error:
            self._unread.append(error)
            del self._files[blob]
            return like
        self._known[blob] = printed
        if printed:
            lost = measure.energy([printed.resolution(values)])
            self._coarsest = max(
                self._coarsest, min(measure.relative(lost, measure.energy([like])), 1)
            )
        return values.reshape(like.shape).astype(
            "float32" if like.dtype.kind == "f" else like.dtype
        )

    def notes(self) -> tuple[str, ...]:
        if len(self._unread) > len(self._files):  # it is how they are read that is wrong
            raise self._unread[0]
        unused = f"not named after a blob: {', '.join(self._unused[:5])}{', ...' * (len(self._unused) > 5)}"
        blobs = sum(len(node.outputs) for node in self._model.nodes)
        return (
            f"{len(self._files)} of {blobs} blobs were dumped",
            *([unused] if self._unused else []),
            *(f"left out, and emulated: {error}" for error in self._unread),
        )


def _renamer(names: Any, known: Collection[str]) -> Callable[[Path], str | None]:
    if callable(names):
        return lambda path: names(path.stem)
    require(
        names is None or isinstance(names, Mapping),
        f"names={names!r:.80} must be a dict from a file's name to its blob's, or a function.",
    )
    names = names or {}
    known_names("blob or layer", names.values(), known)
    return lambda path: names.get(path.name, names.get(path.stem))


def _matched(paths: list[Path], model: Graph, names: Any) -> dict[str, Path]:
    """A file has the blob's name, perhaps with _ for what a file name cannot hold."""

    def plain(name: str) -> str:
        return re.sub(r"[^\w.-]", "_", name).strip("_")

    blobs = [blob for node in model.nodes for blob in node.outputs]
    known = {node.name: node.outputs[0] for node in model.nodes} | {blob: blob for blob in blobs}
    renamed = _renamer(names, known)
    exact, alike = set(blobs), Counter(map(plain, blobs))
    by_plain = {plain(blob): blob for blob in blobs}
    files: dict[str, Path] = {}
    for path in paths:
        blob = next((name for name in (path.name, path.stem) if name in exact), None)
        blob = known.get(renamed(path) or "", blob)
        if blob is None and plain(path.stem) in by_plain:
            require(
                alike[plain(path.stem)] == 1, f"{path.name} could be named after several blobs."
            )
            blob = by_plain[plain(path.stem)]
        if blob in files:
            raise WorkbenchError(
                f"both {files[blob].name} and {path.name} are named after {blob!r}."
            )
        if blob is not None:
            files[blob] = path
    require(
        files,
        f"no file is named after a blob, as {plain(blobs[-1])}.npy would be."
        " names= maps other names.",
    )
    return files
