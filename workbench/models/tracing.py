"""Tracing: an exact run and a rounded run go through the model side by side."""

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from workbench.backends.base import Backend
from workbench.backends.choose import backend as choose
from workbench.backends.choose import device_of
from workbench.errors import KernelError, require
from workbench.models import measure
from workbench.models.devices import Device, Kernels, Seen
from workbench.models.dumps import Dumps
from workbench.models.graph import INPUT, Graph, Node, Outputs
from workbench.models.load import Sample, checked_model, measurable, samples
from workbench.models.run import Runs
from workbench.models.steps import (
    EXACT,
    REFERENCE,
    advance,
    for_case,
    masked,
    model_options,
    operands_of,
    step,
    storage,
)
from workbench.models.trace import FAULTY, VERDICTS, Maps, Row, Trace, percent
from workbench.numerics.arrays import Array
from workbench.numerics.formats import FLOAT32
from workbench.numerics.precision import Precision
from workbench.options import Options
from workbench.progress import progress_bar
from workbench.reports.report import Report

_REPORTS = 3  # each holds whole tensors
_WORST_CHANNELS = 3
_CHANNELS, _OVERVIEW, _PLANE = (256,), (64, 32), (32, 32)
_POOLED = ("own_error", "accumulated_error", "weight_error", "activation_error")


def trace(
    model: Graph,
    inputs: Any = None,
    *,
    precision: str | Precision = "fp16s",
    backend: Any = "reference",
    dumps: Any = None,
    dtype: Any = None,
    layout: str = "NCHW",
    **options: Any,
) -> Trace:
    """Where along the model `precision` loses accuracy, against float64.

    The reference emulates the precision. Any other back end runs each layer, and is judged on it.
    `dumps` is a folder of a device's blobs to judge instead, in `dtype` and `layout`.
    """
    model, chosen = checked_model(model), choose(backend)
    settings = model_options(chosen, {**options, "precision": precision})
    device = Device() if chosen == REFERENCE else Kernels(chosen)
    if dumps is None:
        require(
            (dtype, layout) == (None, "NCHW"),
            "dtype and layout describe dumps=, which is not given.",
        )
    else:
        require(chosen == REFERENCE, "Pass dumps or a back end, not both.")
        device = Dumps(model, dumps, dtype, layout, settings.pack)
        inputs = device.inputs() if inputs is None else inputs
    fed = measurable(samples(model, inputs))
    require(dumps is None or len(fed) == 1, "A folder of dumps holds one sample, so give one.")
    rows: dict[str, Row] = {}
    reports: dict[str, Report] = {}
    totals = {name: np.zeros(2) for name in model.outputs}
    with progress_bar(len(fed) * len(model.nodes), "Tracing") as bar:
        for sample in fed:
            for row, report in _walk(model, sample, settings, device, totals):
                rows[row.name] = _pooled(rows[row.name], row) if row.name in rows else row
                if report and row.verdict in FAULTY and len(reports) < _REPORTS:
                    reports.setdefault(row.name, report)
                bar.update()
    return Trace(
        name=model.name,
        options=settings,
        backend=device.name,
        rows=tuple(rows.values()),
        output_errors={name: measure.relative(*total) for name, total in totals.items()},
        reports=reports,
        notes=(*device.notes(), *_whole_run(model, fed, chosen, settings)),
        device=device_of(chosen) if dumps is None else str(dumps),
        model=model,
        inputs=tuple(fed),
    )


def _whole_run(
    model: Graph, fed: list[Sample], backend: Backend, options: Options
) -> Iterator[str]:
    """A verdict needs every weight rounded. In a network, ncnn keeps some in float32 and loses less."""
    if backend.loads == model.suffix and storage(options) != FLOAT32:
        with suppress(KernelError):
            outputs = Runs(model, fed, backend, options).outputs()
            error = measure.worst_error(
                Runs(model, fed, REFERENCE, EXACT).outputs(), outputs, model.outputs
            )
            yield f"each layer ran alone, on rounded weights; the whole network is {percent(error)} off"


def _walk(
    model: Graph, sample: Sample, options: Options, device: Device, totals: dict[str, Array]
) -> Iterator[tuple[Row, Report | None]]:
    clean, lossy = dict(sample), dict(sample)
    for node in model.nodes:
        operands, sums, asked = operands_of(node, clean), measure.Sums(), masked(node, options)
        exact = step(node, operands, EXACT, sums)
        seen = device.real(node, operands_of(node, lossy), asked)
        own = device.own(node, operands, asked)
        row = _row(model, node, device.storing(asked), operands, sums, exact, own, seen)
        yield (
            replace(
                row, overflow=_overflow(node, row, asked, operands_of(node, lossy), exact, seen)
            ),
            seen.report,
        )
        advance(model, node, clean, exact)
        advance(model, node, lossy, seen.outputs)
    for name, total in totals.items():
        total += measure.squared_error([clean[name]], [lossy[name]]), measure.energy([clean[name]])


def _row(
    model: Graph,
    node: Node,
    options: Options,
    operands: Outputs,
    sums: measure.Sums,
    exact: Outputs,
    own: Outputs,
    seen: Seen,
) -> Row:
    energy = measure.energy(exact)

    def error(expected: Outputs, actual: Outputs) -> float:
        return measure.relative(measure.squared_error(expected, actual), energy)

    weights = node.stored_weights
    by_weights = (
        measure.with_rounded_weights(node, operands, options, sums.cases) if weights else exact
    )
    is_int8 = any(w.dtype == np.int8 for w in node.weights.values()) and bool(sums.cases)
    precision = (for_case(sums.cases[0], options) if sums.cases else options).precision
    if node.layer == INPUT or (options.declared.is_quantized and not sums.cases):
        precision = "fp32"
    low, high = measure.value_range(exact)
    return Row(
        name=node.name,
        layer=node.layer,
        shape=exact[0].shape,
        precision="int8" if is_int8 else str(precision),
        own_error=error(exact, own),
        accumulated_error=error(exact, seen.outputs),
        weight_error=error(exact, by_weights),
        activation_error=error(by_weights, own),
        low=low,
        high=high,
        accumulator=0.0 if is_int8 else sums.reach,
        peak=measure.peak([*exact, *weights]),
        underflow=measure.underflow(exact, options),
        verdict=seen.verdict,
        finding=seen.finding,
        energy=energy,
        own=_maps(model, exact[0], own[0]),
        accumulated=_maps(model, exact[0], seen.outputs[0]),
    )


def _overflow(
    node: Node, row: Row, options: Options, operands: Outputs, exact: Outputs, seen: Seen
) -> str:
    """Where a value stopped fitting in this layer, if the layer was given numbers."""
    if node.layer == INPUT or not all(
        np.isfinite(x).all() for x in operands if x.dtype.kind == "f"
    ):
        return ""
    format = storage(options)

    def too_large(arrays: Outputs) -> bool:
        return bool(np.isinf(format.round(np.array(measure.peak(arrays)), options.rounding)))

    if row.precision != "int8" and too_large(node.stored_weights):
        return "weights"
    if too_large(operands):
        return "input"
    if (
        not too_large(exact)
        and options.declared.accumulator == "float16"
        and row.accumulator > format.largest / 2
    ):
        # The output may hide it: a norm whose variance is infinite gives zeros.
        sums = measure.Sums(emulate=True)
        step(node, operands, options, sums)
        if not math.isfinite(sums.reach):
            return "accumulator"
    pairs = zip(exact, seen.outputs, strict=True)
    is_lost = any(a.shape == b.shape and (np.isfinite(a) & ~np.isfinite(b)).any() for a, b in pairs)
    return "output" if is_lost and seen.verdict not in FAULTY else ""


def _maps(model: Graph, exact: Array, actual: Array) -> Maps:
    error = np.atleast_1d(model.channels_first(measure.difference(exact, actual)))
    if not error.size:
        error = np.zeros(1)
    error = error.reshape(len(error), -1, error.shape[-1] if error.ndim > 2 else 1)
    with np.errstate(all="ignore"):
        error = error / (math.sqrt(measure.energy([exact]) / error.size) or 1)
        channels = np.sqrt(np.mean(error**2, (1, 2)))
    order = np.argsort(-channels, kind="stable")[:_WORST_CHANNELS]
    return Maps(
        channels=measure.reduced(channels, _CHANNELS),
        overview=measure.reduced(error.max(2), _OVERVIEW),
        plane=measure.reduced(error[order[0]], _PLANE),
        worst=tuple(int(channel) for channel in order if channels[channel]),
        shape=error.shape,
    )


def _pooled(a: Row, b: Row) -> Row:
    """Two samples as one: errors over all their elements, and the worse of everything else."""
    energy = a.energy + b.energy

    def pool(name: str) -> float:
        errors = [getattr(row, name) for row in (a, b)]
        if not energy or math.inf in errors:
            return max(errors)
        return math.sqrt((errors[0] ** 2 * a.energy + errors[1] ** 2 * b.energy) / energy)

    judged = max(a, b, key=lambda row: VERDICTS.index(row.verdict))
    changes: dict[str, Any] = {name: pool(name) for name in _POOLED}
    changes |= {
        name: max(getattr(a, name), getattr(b, name))
        for name in ("high", "accumulator", "peak", "underflow")
    }
    return replace(
        max(a, b, key=lambda row: row.accumulated_error),
        **changes,
        low=min(a.low, b.low),
        overflow=a.overflow or b.overflow,
        verdict=judged.verdict,
        finding=judged.finding,
        energy=energy,
    )
