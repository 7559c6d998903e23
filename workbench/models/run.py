"""A whole model on a back end, with some layers kept in fp32."""

import weakref
from collections.abc import Collection, Sequence
from functools import cached_property, partial
from tempfile import NamedTemporaryFile
from typing import Any

import numpy as np

from workbench.backends.base import Backend
from workbench.backends.choose import backend as choose
from workbench.backends.choose import call
from workbench.errors import Crashed, KernelError, Unsupported
from workbench.models.graph import Graph, Outputs
from workbench.models.load import Sample, checked_model, has_several, samples
from workbench.models.quantization import Quantization, Quantizer
from workbench.models.steps import (
    Blobs,
    advance,
    masked,
    model_options,
    nothing_ran,
    operands_of,
    runner,
    step,
)
from workbench.options import Options


def run_model(model: Graph, inputs: Any, backend: Any = "reference", **options: Any) -> Any:
    """The outputs as a dict of arrays by name, or a list of dicts for a list of samples.

    An engine runs a model of its own kind whole. Everything else goes layer by layer.
    """
    chosen = choose(backend)
    run = Runs(checked_model(model), samples(model, inputs), chosen, model_options(chosen, options))
    outputs = [{name: np.array(y) for name, y in each.items()} for each in run.outputs()]
    return outputs if has_several(inputs) else outputs[0]


class Runs:
    """Runs of one model on the same samples. Each resumes, if it can, from a point in the last."""

    def __init__(
        self,
        model: Graph,
        fed: list[Sample],
        backend: Backend,
        options: Options,
        quantization: Quantization | None = None,
    ) -> None:
        self._quantizer = quantization and Quantizer(quantization)
        self.model, self.fed, self.backend, self.options = model, fed, backend, options
        self._last: list[bool] = []
        self._saved_at, self._saved = 0, fed

    def outputs(self, keep: Collection[str] = ()) -> list[Blobs]:
        """Raises KernelError if the back end gives none."""
        if self.backend.loads == self.model.suffix:
            return self._whole(keep)
        kept = [node.name in keep for node in self.model.nodes]
        # A search changes one layer after another, so the next run will share as much as this one.
        shared = next(
            (i for i, (a, b) in enumerate(zip(kept, self._last, strict=False)) if a != b), 0
        )
        start, states = (self._saved_at, self._saved) if self._saved_at <= shared else (0, self.fed)
        states = [self._through(range(start, shared), blobs, kept) for blobs in states]
        self._last, self._saved_at, self._saved = kept, shared, states
        ends = (self._through(range(shared, len(kept)), blobs, kept) for blobs in states)
        return [{name: blobs[name] for name in self.model.outputs} for blobs in ends]

    def _through(self, span: range, blobs: Blobs, kept: Sequence[bool]) -> Blobs:
        blobs, run_case = dict(blobs), runner(self.backend)
        for index in span:
            node = self.model.nodes[index]
            options = masked(node, self.options, kept[index])
            operands: Outputs = operands_of(node, blobs)
            if self._quantizer and not kept[index]:
                node, operands = self._quantizer(node, operands)
            try:
                outputs = step(node, operands, options, run_case)
            except KernelError as error:
                error.add_note(f"In {node.where}, {node.layer} {node.name!r}.")
                raise
            advance(self.model, node, blobs, outputs)
        return blobs

    @cached_property
    def _weights(self) -> Any:
        """A file for the worker to read: sending it the bytes took longer than a run."""
        file = NamedTemporaryFile(prefix="workbench-", suffix=".bin")  # noqa: SIM115
        weakref.finalize(self, file.close)
        file.write(self.model.weight_bytes())
        file.flush()
        return file

    def _whole(self, keep: Collection[str]) -> list[Blobs]:
        engine, model = self.backend, self.model
        task = partial(
            engine.run_whole,
            model.text(keep),
            self._weights.name,
            self.options,
            self.fed,
            model.outputs,
        )
        try:
            return call(engine, task)[0]
        except Unsupported as reason:
            raise nothing_ran(
                "skip",
                f"{engine.name} cannot run {model.name} at {self.options.precision}: {reason}."
                ' backend="reference" emulates every precision.',
            ) from None
        except Crashed as crash:
            message = f"{engine.name} did not run {model.name}. {crash.cause}"
            raise nothing_ran("crash", message, crash.log) from None
