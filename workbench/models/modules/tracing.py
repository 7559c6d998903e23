"""A module's trace. It runs in float64, then narrowed on clean values, then narrowed as a whole."""

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch

from workbench.errors import WorkbenchError
from workbench.models import measure
from workbench.models.modules.calibration import for_module
from workbench.models.modules.calls import (
    Call,
    array,
    called,
    calls,
    copied,
    device_of,
    name_of,
    notes_on,
    outputs_of,
    submodules,
    widest,
)
from workbench.models.modules.narrowing import (
    Narrowed,
    dtype_for,
    hold,
    input_channels,
    matrices,
    own_tensors,
)
from workbench.models.modules.watching import FIRST, Key, Visit, Watch
from workbench.models.overflow import MASK, ceiling, clamping, fits, keeping
from workbench.models.patterns import matching
from workbench.models.quantization import Quantization
from workbench.models.rows import add_row, maps, measured
from workbench.models.steps import Blobs, storage
from workbench.models.trace import Row, Trace
from workbench.numerics.arrays import Array
from workbench.options import Options
from workbench.progress import progress_bar

Visits = Mapping[Key, Visit]
# An infinity that leaves a larger error than this was not a harmless part of a mask.
_SPOILED = 0.1


def trace_module(
    module: torch.nn.Module,
    inputs: Any,
    options: Options,
    keep: Any,
    quantization: Quantization | None,
    calibration: Any,
) -> Trace:
    fed = calls(module, inputs)
    quantization, notes = for_module(quantization, module, fed, calibration)
    keep = matching("keep", keep, submodules(module))
    tracer = _Tracer(module, fed[0], options, keep, quantization)
    rows: dict[str, Row] = {}
    exact, actual = [], []
    with progress_bar(len(fed), "Tracing") as bar:
        for call in fed:
            expected, given, made = tracer.sample(call)
            exact.append(expected)
            actual.append(given)
            for row in made:
                add_row(rows, row)
            bar.update()
    if quantization and all(row.precision == "fp32" for row in rows.values()):
        notes += ("nothing was quantised: no linear layer or convolution ran that is not kept",)
    mended_error = None
    if any(row.overflow for row in rows.values()):
        mended_error = measure.worst_error(exact, actual, list(exact[0]))
    return Trace(
        name=name_of(module),
        options=options,
        backend="torch",
        device=device_of(module),
        rows=tuple(rows.values()),
        output_errors=_as_it_is(module, fed, exact, tracer),
        keep=tuple(tracer.keep),
        mended=tuple(tracer.mended),
        mended_error=mended_error,
        quantization=quantization,
        notes=(*notes, *notes_on(module, tracer.wide_type)),
    )


def _as_it_is(
    module: torch.nn.Module, fed: list[Call], exact: list[Blobs], tracer: "_Tracer"
) -> dict[str, float]:
    """The output errors with nothing mended, and no hooks, which turn some fused kernels off."""
    plain = Narrowed(module, tracer.low.dtype, tracer.low.quantization)
    plain.keep(tracer.keep)
    try:
        actual = [outputs_of(called(plain.module, call, plain.input_type)) for call in fed]
    except WorkbenchError:  # PyTorch refused a constant
        return dict.fromkeys(exact[0], math.inf)
    return {name: measure.worst_error(exact, actual, [name]) for name in exact[0]}


class _Tracer:
    def __init__(
        self,
        module: torch.nn.Module,
        call: Call,
        options: Options,
        keep: list[str],
        quantization: Quantization | None,
    ) -> None:
        self.options, self.keep, self.format = options, keep, storage(options)
        self.low = Narrowed(module, dtype_for(options), quantization)
        self.wide, self.wide_type = widest(module, call)
        self.mended: list[str] = []
        self.clamps = self._clamp_masks()
        self.low.keep(keep)
        self.kept = self.low.kept
        self.rounded = copied(self.wide)
        for name, part in submodules(self.rounded).items():
            for key, w in own_tensors(self.low.parts[name]).items():
                hold(part, key, w.to(self.wide_type))

    def _clamp_masks(self) -> dict[str, str]:
        remedies = {}
        for name in self.low.parts.keys() - self.low.inside(self.keep):
            for key, w in self.low.wide[name].items():
                narrow = self.low.narrow[name][key]
                lost = narrow.isinf() & w.isfinite() & (w.abs() >= MASK)
                if lost.any():
                    remedies[name] = clamping(float(w[lost][0]), self.format)
                    narrow[lost] = (w[lost].sign() * ceiling(self.format)).to(narrow.dtype)
        return remedies

    def sample(self, call: Call) -> tuple[Blobs, Blobs, list[Row]]:
        def run(module: Any, dtype: Any, clean: Visits | None = None) -> tuple[Blobs, Visits]:
            with Watch(clean).over(submodules(module)) as visits:
                result = called(module, call, dtype)
            return outputs_of(result), visits

        expected, clean = run(self.wide, self.wide_type)
        by_weights = run(self.rounded, self.wide_type, clean)[1]
        self.low.keep(self.keep)
        own = run(self.low.module, self.low.input_type, clean)[1]
        callees: dict[Key | None, list[Key]] = {key: [] for key in (None, *clean)}
        for key, visit in clean.items():
            callees[visit.caller].append(key)
        shown = [
            key
            for key, visit in clean.items()
            if visit.outputs and key in own and (visit.computes or not callees[key])
        ]
        handed = {key: _worst_handed_on(key, callees[key], clean, own) for key in shown}
        overflows = {
            key: self._overflow(clean[key], own[key], [clean[k] for k in callees[key]], handed[key])
            for key in shown
        }
        spoiled = list(dict.fromkeys(key[0] for key in shown if overflows[key]))
        self.mended += [name for name in spoiled if name not in self.mended]
        self.low.keep([*self.keep, *self.mended])
        given, real = run(self.low.module, self.low.input_type)
        rows = []
        for key in shown:
            row = self._row(clean[key], own[key], by_weights.get(key), real.get(key), handed[key])
            if clamp := self.clamps.get(row.name) or own[key].clamp:
                row = replace(row, overflow="weights", remedy=clamp)
            # Later layers that only read a value that is too large are part of the same overflow.
            elif overflows[key] and (overflows[key] != "input" or row.name == spoiled[0]):
                row = replace(row, overflow=overflows[key], remedy=keeping(spoiled))
            rows.append(row)
        return expected, given, rows

    def _weights(self, name: str) -> list[Array]:
        """The extremes of each, short of masks."""
        sizes = (w.abs().nan_to_num(0, 0) for w in self.low.wide[name].values() if w.numel())
        return [array(size.masked_fill(size >= MASK, 0).max()) for size in sizes]

    def _overflow(
        self, clean: Visit, own: Visit, callees: list[Visit], handed: tuple[Array, Array]
    ) -> str:
        def too_large(arrays: Any) -> bool:
            return not fits(measure.peak([_unmasked(x, x) for x in arrays]), self.format)

        if clean.name in self.kept:
            return ""
        if too_large(self._weights(clean.name)):
            return "weights"
        if _error(*handed) <= _SPOILED:
            return ""
        if any(too_large(x.values()) for x in (clean.inputs, *(c.outputs for c in callees))):
            return "input"
        if too_large(handed[:1]):
            return "output"
        return "intermediate" if own.made_infinity else ""

    def _row(
        self,
        clean: Visit,
        own: Visit,
        by_weights: Visit | None,
        real: Visit | None,
        handed: tuple[Array, Array],
    ) -> Row:
        def outputs(visit: Visit | None) -> list[Array]:
            found = visit.outputs if visit else {}
            return [_unmasked(y, found.get(name, y * np.nan)) for name, y in clean.outputs.items()]

        part, exact = self.low.parts[clean.name], outputs(clean)
        first = partial(channels_first, part)
        fields = measured(exact, outputs(own), outputs(by_weights), outputs(real), first)
        if (error := _error(*handed)) > fields["own_error"] and next(part.children(), None):
            fields |= {"own_error": error, "activation_error": error, "own": maps(*handed, first)}
        is_kept = clean.name in self.kept
        precision, quantization = str(self.options.precision), self.low.quantization
        x = clean.inputs.get(FIRST) if matrices(part) else None
        if quantization and matrices(part):
            precision = quantization.weights
        return Row(
            name=clean.name,
            layer=name_of(part),
            precision="fp32" if is_kept else precision,
            outliers=() if x is None else measure.outliers(np.moveaxis(x, input_channels(part), 0)),
            accumulator=0.0,
            peak=measure.peak([*exact, *self._weights(clean.name)]),
            underflow=0.0 if is_kept else measure.underflow(exact, self.options),
            **fields,
        )


def channels_first(part: torch.nn.Module, y: Array) -> Array:
    """Images and what a 1-D convolution makes have channels second. Sequences have them last."""
    is_second = y.ndim > 3 or name_of(part).endswith("1d")
    return np.moveaxis(y, 1 if is_second else -1, 0) if y.ndim > 1 else y


def _unmasked(exact: Array, actual: Array) -> Array:
    """With zeros where a mask is, and still masks."""
    if exact.shape != actual.shape or not exact.size or exact.min() > -MASK:
        return actual
    return np.where((exact <= -MASK) & (actual <= -1e3), 0, actual)


def _error(exact: Array, actual: Array) -> float:
    return measure.relative(measure.squared_error([exact], [actual]), measure.energy([exact]))


def _worst_handed_on(
    key: Key, callees: list[Key], clean: Visits, own: Visits
) -> tuple[Array, Array]:
    """A submodule's own code makes its outputs, and the inputs of those that it calls."""
    sides = [(clean[key].outputs, own[key].outputs)]
    sides += [(clean[each].inputs, own[each].inputs) for each in callees if each in own]
    pairs = [
        (_unmasked(x, x), _unmasked(x, actual.get(name, x)))
        for exact, actual in sides
        for name, x in exact.items()
    ]
    return max(pairs, key=lambda pair: _error(*pair))
