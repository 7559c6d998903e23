"""Tracing: an exact run and a rounded run go through the model side by side."""

from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from workbench.backends.base import Backend
from workbench.backends.choose import backend as choose
from workbench.backends.choose import device_of
from workbench.errors import KernelError, require
from workbench.models import measure
from workbench.models.devices import Device, Kernels, Quantized, Seen
from workbench.models.dumps import Dumps
from workbench.models.graph import INPUT, Graph, Node, Outputs
from workbench.models.load import Sample, checked_model, is_module, measurable, samples
from workbench.models.measure import Sums
from workbench.models.overflow import clamped, keeping, overflow_in
from workbench.models.patterns import matching
from workbench.models.quantization import for_model, quantization_for
from workbench.models.rows import add_row, measured
from workbench.models.run import Runs
from workbench.models.steps import (
    EXACT,
    REFERENCE,
    Blobs,
    advance,
    for_case,
    masked,
    model_options,
    operands_of,
    step,
    storage,
)
from workbench.models.trace import FAULTY, Row, Trace, percent
from workbench.numerics.formats import FLOAT32
from workbench.numerics.precision import Precision
from workbench.options import Options
from workbench.progress import progress_bar
from workbench.reports.report import Report

_REPORTS = 3  # each holds whole tensors


def trace(
    model: Any,
    inputs: Any = None,
    *,
    precision: str | Precision = "fp16s",
    backend: Any = "reference",
    keep: Any = (),
    activations: str | None = None,
    calibration: Any = None,
    dumps: Any = None,
    names: Any = None,
    dtype: Any = None,
    layout: str = "NCHW",
    **options: Any,
) -> Trace:
    """Where along the model `precision` loses accuracy, against float64.

    The reference emulates the precision. Any other back end runs each layer, and is judged on it.
    `dumps` is a folder of a device's blobs to judge instead, in `dtype` and `layout`;
    `names` maps its files to blobs.
    A torch.nn.Module really runs. `keep` has the names or patterns of layers to leave in fp32.
    An 8- or 4-bit `precision` is that of the weights, and `activations` that of the products'
    inputs, whose scales may come from the samples in `calibration`.
    """
    quantization = quantization_for(precision, activations, calibration, not is_module(model))
    precision = "fp32" if quantization else precision
    if is_module(model):
        from workbench.models.modules.tracing import trace_module

        require(
            backend == "reference" and not options and dumps is names is dtype is None,
            "A module runs on PyTorch, so it takes no back end, dumps or other options.",
        )
        return trace_module(
            model, inputs, Options(precision=precision), keep, quantization, calibration
        )
    model, chosen = checked_model(model), choose(backend)
    settings = model_options(chosen, {**options, "precision": precision})
    device = Device() if chosen == REFERENCE else Kernels(chosen)
    keep = matching("keep", keep, model.by_name)
    if quantization:
        require(
            chosen == REFERENCE and dumps is None,
            f"Only the reference emulates {quantization.weights}, so give no back end or dumps.",
        )
    if dumps is None:
        require(
            (names, dtype, layout) == (None, None, "NCHW"),
            "names, dtype and layout describe dumps=, which is not given.",
        )
    else:
        require(chosen == REFERENCE, "Pass dumps or a back end, not both.")
        device = Dumps(model, dumps, names, dtype, layout, settings.pack)
        inputs = device.inputs() if inputs is None else inputs
    fed = measurable(samples(model, inputs))
    require(dumps is None or len(fed) == 1, "A folder of dumps holds one sample, so give one.")
    quantization, notes = for_model(quantization, model, fed, calibration)
    walk = _Walk(model, settings, Quantized(quantization, keep) if quantization else device, keep)
    walk.label = quantization.weights if quantization else ""
    with progress_bar(len(fed) * len(model.nodes), "Tracing") as bar:
        for sample in fed:
            for _ in walk.through(sample):
                bar.update()
    if whole := _whole_run(model, fed, chosen, settings, walk.keep):
        alone = percent(max(walk.errors(walk.as_it_is).values()))
        notes += (
            f"the output error is that of the network run whole; in the rows each layer ran alone,"
            f" on rounded weights, which adds up to {alone}",
        )
    return Trace(
        name=model.name,
        options=settings,
        backend=device.name,
        rows=tuple(walk.finished_rows()),
        output_errors=walk.errors(whole or walk.as_it_is),
        reports=walk.reports,
        notes=(
            *notes,
            *_on_quantizing(model, walk.rows, bool(quantization) or settings.declared.is_quantized),
            *device.notes(),
        ),
        quantization=quantization,
        keep=walk.keep,
        mended=tuple(walk.mended),
        mended_error=max(walk.errors(walk.lossy).values()) if walk.mended or walk.clamps else None,
        device=device_of(chosen) if dumps is None else str(dumps),
        model=model,
        inputs=tuple(fed),
    )


def _on_quantizing(model: Graph, rows: dict[str, Row], was_asked: bool) -> Iterator[str]:
    if count := sum(node.is_quantized for node in model.nodes):
        yield (
            f"{count} layers are quantised in the file, and the float64 run has them so too. What"
            " that costs is not in these errors: wb.diff(float_model, model, inputs) gives it"
        )
    others = (rows[node.name] for node in model.nodes if not node.is_quantized)
    if was_asked and all(row.precision == "fp32" for row in others):
        yield "nothing was quantised: no layer that is not kept has float weights to multiply by"


def _whole_run(
    model: Graph, fed: list[Sample], backend: Backend, options: Options, keep: Collection[str]
) -> list[Blobs] | None:
    """A verdict needs every weight rounded. In a network, ncnn keeps some in float32 and loses less."""
    if backend.loads == model.suffix and storage(options) != FLOAT32:
        with suppress(KernelError):
            return Runs(model, fed, backend, options).outputs(keep)
    return None


class _Walk:
    """A layer that overflows runs again in fp32, so that those after it can still be measured."""

    def __init__(self, model: Graph, options: Options, device: Device, keep: list[str]) -> None:
        self.original, self.options, self.device, self.keep = model, options, device, tuple(keep)
        self.model, self.clamps = model, dict[str, str]()
        if device.can_rerun:
            self.model, self.clamps = clamped(model, storage(options), keep)
        self.label = ""  # for the precision of the layers that the device quantises
        self.rows: dict[str, Row] = {}
        self.reports: dict[str, Report] = {}
        self.mended: dict[str, str] = {}  # each with the layer at which its overflow began
        # For each sample, the outputs.
        self.exact: list[Blobs] = []
        self.lossy: list[Blobs] = []
        self.as_it_is: list[Blobs] = []

    def errors(self, actual: list[Blobs]) -> dict[str, float]:
        return {y: measure.worst_error(self.exact, actual, [y]) for y in self.model.outputs}

    def finished_rows(self) -> Iterator[Row]:
        for name, row in self.rows.items():
            if stretch := [each for each, origin in self.mended.items() if origin == name]:
                row = replace(row, remedy=keeping(stretch))
            elif name in self.clamps:
                row = replace(row, overflow="weights", remedy=self.clamps[name])
            yield row

    def through(self, sample: Sample) -> Iterator[None]:
        model, device = self.model, self.device
        clean, lossy = dict(sample), dict(sample)
        unmended: Blobs | None = None
        origins: dict[str, str] = {}  # of the blobs that mended layers made
        for node in model.nodes:
            asked = masked(node, self.options, node.name in self.keep)
            operands, given, sums = operands_of(node, clean), operands_of(node, lossy), Sums()
            exact = step(node, operands, EXACT, sums)
            seen = device.real(node, given, asked)
            own = device.own(node, operands, asked)
            by_weights = device.by_weights(node, operands)
            held = device.storing(asked)
            row = _row(model, node, held, operands, sums, exact, own, by_weights, seen)
            row = row if by_weights is None else replace(row, precision=self.label)
            overflow, outputs = overflow_in(node, row, asked, given, exact, seen), seen.outputs
            if overflow and device.can_rerun:
                unmended = dict(lossy) if unmended is None else unmended
                earlier = [origins[x] for x in node.inputs if x in origins and overflow == "input"]
                origin = self.mended.setdefault(node.name, earlier[0] if earlier else node.name)
                origins |= dict.fromkeys(node.outputs, origin)
                overflow = "" if earlier else overflow
                outputs = step(node, given, masked(node, asked, kept=True))
                mended = measured(exact, own, exact, outputs, model.channels_first)
                row = replace(
                    row,
                    accumulated=mended["accumulated"],
                    accumulated_error=mended["accumulated_error"],
                )
            add_row(self.rows, replace(row, overflow=overflow))
            if seen.report and row.verdict in FAULTY and len(self.reports) < _REPORTS:
                self.reports.setdefault(node.name, seen.report)
            if unmended is not None:
                advance(model, node, unmended, device.own(node, operands_of(node, unmended), asked))
            advance(model, node, clean, exact)
            advance(model, node, lossy, outputs)
            yield
        if self.clamps:  # what a clamp costs is part of the error
            (clean,) = Runs(self.original, [sample], REFERENCE, EXACT).outputs()
        self.exact.append(clean)
        self.lossy.append(lossy)
        self.as_it_is.append(lossy if unmended is None else unmended)


def _row(
    model: Graph,
    node: Node,
    options: Options,
    operands: Outputs,
    sums: Sums,
    exact: Outputs,
    own: Outputs,
    by_weights: Outputs | None,
    seen: Seen,
) -> Row:
    weights = node.stored_weights
    if by_weights is None:
        by_weights = (
            measure.with_rounded_weights(node, operands, options, sums.cases) if weights else exact
        )
    has_channels = node.matrices and operands[0].ndim
    is_int8 = any(w.dtype == np.int8 for w in node.weights.values()) and bool(sums.cases)
    precision = (for_case(sums.cases[0], options) if sums.cases else options).precision
    if node.layer == INPUT or (options.declared.is_quantized and not sums.cases):
        precision = "fp32"
    return Row(
        name=node.name,
        layer=node.layer,
        precision="int8" if is_int8 else str(precision),
        accumulator=0.0 if is_int8 else sums.reach,
        peak=measure.peak([*exact, *weights]),
        underflow=measure.underflow(exact, options),
        outliers=measure.outliers(np.moveaxis(operands[0], node.input_channels, 0))
        if has_channels
        else (),
        verdict=seen.verdict,
        finding=seen.finding,
        **measured(exact, own, by_weights, seen.outputs, model.channels_first),
    )
