"""A loaded model as the subject of a plan."""

from collections.abc import Collection, Sequence
from contextlib import suppress
from typing import Any

from workbench.backends.base import Backend
from workbench.backends.choose import device_of
from workbench.errors import Unsupported
from workbench.models import measure
from workbench.models.graph import INPUT, Graph
from workbench.models.load import Sample
from workbench.models.overflow import clamped
from workbench.models.planning.subject import LARGE, Subject, Units
from workbench.models.quantization import Quantization
from workbench.models.run import Runs
from workbench.models.steps import (
    EXACT,
    REFERENCE,
    Blobs,
    advance,
    for_case,
    operands_of,
    step,
    storage,
)
from workbench.options import Options


class GraphSubject(Subject):
    def __init__(
        self,
        model: Graph,
        fed: list[Sample],
        backend: Backend,
        options: Options,
        quantization: Quantization | None,
    ) -> None:
        self.name, self.fingerprint = model.name, model.fingerprint
        self.backend, self.device = backend.name, device_of(backend)
        self.model, self.options, self.quantization = model, options, quantization
        if backend.loads != model.suffix:
            self.model, clamps = clamped(model, storage(options))
            self.notes = tuple(f"{name}: {remedy}" for name, remedy in clamps.items())
        weights = sum(w.size for node in model.nodes for w in node.weights.values())
        self.is_large = weights >= LARGE and not backend.loads
        self._runs: Any = Runs(self.model, fed, backend, options, quantization)
        self._is_quick = False
        if self.is_large and backend == REFERENCE and model.suffix == ".onnx":
            with suppress(ImportError, Unsupported):
                from workbench.models.planning.onnx_pieces import Pieces

                pieces = Pieces(self.model, model, fed, options, quantization)
                self._runs, self._is_quick = pieces, True
                self.exact, self.work, self.device = pieces.exact, pieces.work, pieces.device
        if not self._is_quick:
            surveys = [_survey(model, sample, options) for sample in fed]
            self.exact, self.work = [exact for exact, _ in surveys], surveys[0][1]
        if quantization:
            self.work = {k: count for k, count in self.work.items() if model.node(k).matrices}

    def levels(self) -> Sequence[Units]:
        """In a large model, each product goes with the layers that follow it."""
        if not self.is_large:
            return super().levels()
        groups: list[list[str]] = []
        for name in self.work:
            if not groups or self.model.node(name).matrices:
                groups.append([])
            groups[-1].append(name)
        return [{group[0]: tuple(group) for group in groups}]

    def prepare(self, units: Units) -> None:
        if self._is_quick:
            self._runs.cut(units)

    def keeping(self, layers: frozenset[str]) -> list[Blobs]:
        return self._runs.outputs(layers)

    def weight_bytes(self, layers: Collection[str]) -> int:
        total = sum(w.nbytes for node in self.model.nodes for w in node.weights.values())
        for node in map(self.model.node, self.work.keys() - set(layers)):
            if self.quantization:
                held = ((node.weights[name], axis) for name, axis in node.matrices.items())
                total -= sum(w.nbytes - self.quantization.bytes_of(w, axis) for w, axis in held)
            else:
                size = 1 if self.options.declared.is_quantized else 2
                total -= sum(w.nbytes - w.size * size for w in node.stored_weights)
        return total


def _survey(model: Graph, sample: Sample, options: Options) -> tuple[Blobs, dict[str, int]]:
    """The exact outputs, and the multiply-adds of each layer that the precision can touch."""
    blobs, work = dict(sample), {}
    for node in model.nodes:
        operands, sums = operands_of(node, blobs), measure.Sums()
        outputs = step(node, operands, EXACT, sums)
        if options.declared.is_quantized:
            is_touched = any(for_case(case, options) == options for case in sums.cases)
        else:
            is_touched = node.layer != INPUT and any(
                x.dtype.kind == "f" for x in (*operands, *outputs)
            )
        if is_touched:
            work[node.name] = sums.multiply_adds
        advance(model, node, blobs, outputs)
    return {name: blobs[name] for name in model.outputs}, work
