"""`plan`: from a model and a target to the layers to keep."""

import math
from collections.abc import Callable, Mapping, Sequence
from numbers import Real
from typing import Any

from workbench.backends.choose import backend as choose
from workbench.errors import KernelError, require
from workbench.models.load import checked_model, is_module, measurable, samples
from workbench.models.patterns import matching
from workbench.models.plan import Plan
from workbench.models.planning.graphs import GraphSubject
from workbench.models.planning.measures import Measure, Metric
from workbench.models.planning.search import smallest_set
from workbench.models.planning.subject import Subject, Units
from workbench.models.quantization import Quantization, for_model, quantization_for
from workbench.models.steps import REFERENCE, Blobs, model_options
from workbench.numerics.precision import Precision, as_precision
from workbench.options import Options
from workbench.progress import progress_bar

# A measure such as accuracy is flat over many plans. This much of the L2 error puts them in order.
_TIE = 1e-12


def plan(
    model: Any,
    inputs: Any,
    *,
    precision: str | Precision = "fp16s",
    target: float = 0.01,
    backend: Any = "reference",
    metric: Metric | None = None,
    groups: Any = None,
    candidates: Any = None,
    activations: str | None = None,
    calibration: Any = None,
    holdout: Any = None,
    **options: Any,
) -> Plan:
    """A small set of layers to keep in fp32, so that no output's relative L2 error is over `target`.

    Every candidate is run on `backend`: with "ncnn", as the .param that `save_model` writes. A
    torch.nn.Module runs on PyTorch. `metric(expected, actual)` is a measure of your own for
    `target`. Each of `groups` is kept whole or not at all, and only `candidates` may be kept.
    `holdout` has samples that the search never sees, to judge its result.
    """
    require(
        isinstance(target, Real) and math.isfinite(target) and (metric or float(target) >= 0),
        f"target={target!r} must be a relative error, such as 0.01 for 1%, or a value of the metric.",
    )
    quantization = quantization_for(precision, activations, calibration, not is_module(model))
    require(
        quantization or as_precision(precision).storage not in ("float32", "float64"),
        f"precision={precision!r} leaves nothing to keep in fp32.",
    )
    options = {**options, "precision": "fp32" if quantization else precision}
    prepared = _for_module if is_module(model) else _for_graph
    on, settings, quantization, notes = prepared(
        model, inputs, backend, options, quantization, calibration
    )
    subject = on(inputs)
    require(subject.work, f"{precision} changes no layer of {subject.name}, so there is no plan.")
    measure, unseen = (
        Measure(metric, subject.exact, float(target)),
        None if holdout is None else on(holdout),
    )
    with progress_bar(len(subject.work), "Planning") as bar:
        search = _Search(subject, measure, float(target), bar)
        for units in _levels(subject, groups, candidates):
            subject.prepare(units)
            if search.meets(_layers(units, units)):
                break
        effects = {unit: search.effect(layers) for unit, layers in units.items()}
        kept, value = search.confirmed(units, effects)
        before = search.real(frozenset())
    layers, held_out = _layers(units, kept), None
    if unseen:
        unseen.prepare(units)
        outputs = unseen.confirming(layers) or unseen.keeping(layers)
        held_out = Measure(metric, unseen.exact, float(target)).of(outputs or None)
    work = sum(subject.work[name] for name in subject.covered(layers))
    every = dict.fromkeys(name for members in units.values() for name in members)
    return Plan(
        name=subject.name,
        options=settings,
        quantization=quantization,
        backend=subject.backend,
        device=subject.device,
        fingerprint=subject.fingerprint,
        target=float(target),
        metric=measure.name,
        is_score=measure.is_score,
        keep=tuple(name for name in every if name in layers),
        groups={unit: members for unit, members in units.items() if members != (unit,)},
        error=value,
        error_before=before,
        holdout_error=held_out,
        layers=len(every),
        effects={unit: effect for unit, (effect, _) in effects.items()},
        arithmetic_share=work / max(sum(subject.work.values()), 1),
        weight_bytes=subject.weight_bytes(layers),
        weight_bytes_before=subject.weight_bytes(()),
        runs=search.runs,
        notes=(*notes, *subject.notes),
    )


Prepared = tuple[Callable[[Any], Subject], Options, Quantization | None, tuple[str, ...]]


def _for_graph(
    model: Any, inputs: Any, backend: Any, options: Any, quantization: Any, calibration: Any
) -> Prepared:
    model, chosen = checked_model(model), choose(backend)
    require(
        not quantization or chosen == REFERENCE,
        f"Only the reference emulates {quantization}, so give no back end.",
    )
    settings = model_options(chosen, options)
    quantization, notes = for_model(quantization, model, samples(model, inputs), calibration)

    def on(given: Any) -> Subject:
        return GraphSubject(
            model, measurable(samples(model, given)), chosen, settings, quantization
        )

    return on, settings, quantization, notes


def _for_module(
    module: Any, inputs: Any, backend: Any, options: Any, quantization: Any, calibration: Any
) -> Prepared:
    from workbench.models.modules.calls import calls
    from workbench.models.modules.tracing import for_module
    from workbench.models.planning.modules import ModuleSubject

    require(
        backend == "reference" and len(options) == 1,
        "A module runs on PyTorch, so it takes no back end or other options.",
    )
    settings = Options(**options)
    quantization, notes = for_module(quantization, module, calls(module, inputs), calibration)

    def on(given: Any) -> Subject:
        return ModuleSubject(module, calls(module, given), settings, quantization)

    return on, settings, quantization, notes


def _levels(subject: Subject, groups: Any, candidates: Any) -> Sequence[Units]:
    levels = subject.levels()
    if groups is None and candidates is None:
        return levels
    names = subject.names()
    if not isinstance(groups, Mapping):
        matching("groups", groups or (), names)
        groups = {each: each for each in ([groups] if isinstance(groups, str) else groups or ())}
    allowed = names if candidates is None else matching("candidates", candidates, names)
    owners: dict[str, str] = {}
    for group, patterns in groups.items():
        for name in matching("groups", patterns, names):
            require(name not in owners, f"groups: {name} is in {owners.get(name)} and in {group}.")
            owners[name] = str(group)
    # What no group holds is on its own if it is a candidate, and otherwise in its usual unit.
    usual = {name: unit for unit, members in levels[0].items() for name in members}
    held = set(subject.covered(owners))
    units: Units = {}
    for name in allowed:
        unit = owners.get(name, usual.get(name) if candidates is None else name)
        if unit and subject.covered([name]) and (name in owners or name not in held):
            units[unit] = (*units.get(unit, ()), name)
    require(units, "None of the candidates is a layer that this precision changes.")
    return [units]


def _layers(units: Units, chosen: Any) -> frozenset[str]:
    return frozenset(layer for unit in chosen for layer in units[unit])


class _Search:
    def __init__(self, subject: Subject, measure: Measure, target: float, bar: Any) -> None:
        self.subject, self.measure, self.bar, self.runs = subject, measure, bar, 0
        self.limit = measure.loss(target)
        self._seen: dict[frozenset[str], tuple[float, float]] = {}

    def _run(self, run: Callable[[], list[Blobs]], may_crash: bool = True) -> tuple[float, float]:
        """The measure's value, and a loss that puts equal values in order."""
        self.runs += 1
        self.bar.total = max(self.bar.total, self.runs + 1)  # the search has no fixed length
        self.bar.update()
        try:
            outputs = run() or None
        except KernelError as error:
            # A kernel that crashes in 16 bits is one more reason to keep its layer in fp32.
            if not may_crash or error.report.verdict == "skip":
                raise
            outputs = None
        value = self.measure.of(outputs)
        loss = self.measure.loss(value)
        if self.measure.metric:
            loss += _TIE * (min(self.measure.error(outputs), 1) - 1)
        return value, loss

    def keeping(self, layers: frozenset[str]) -> tuple[float, float]:
        if layers not in self._seen:
            is_last_resort = layers >= self.subject.work.keys()
            self._seen[layers] = self._run(lambda: self.subject.keeping(layers), not is_last_resort)
        return self._seen[layers]

    def meets(self, layers: frozenset[str]) -> bool:
        return self.keeping(layers)[1] <= self.limit

    def effect(self, layers: Sequence[str]) -> tuple[float, float]:
        value, loss = self._run(lambda: self.subject.alone(layers))
        return abs(value - self.measure.perfect), loss

    def real(self, layers: frozenset[str]) -> float:
        outputs = self.subject.confirming(layers)
        return self.keeping(layers)[0] if outputs is None else self.measure.of(outputs or None)

    def confirmed(
        self, units: Units, effects: Mapping[str, tuple[float, float]]
    ) -> tuple[frozenset[str], float]:
        """The units to keep, and the measure when they really run so."""
        losses = {unit: loss for unit, (_, loss) in effects.items()}
        kept = smallest_set(
            list(units),
            lambda chosen: self.keeping(_layers(units, chosen))[1],
            self.limit,
            losses,
            is_thorough=not self.subject.is_large,
        )
        others = sorted(units.keys() - kept, key=losses.__getitem__)
        while self.measure.loss(value := self.real(_layers(units, kept))) > self.limit and others:
            kept |= {others.pop()}
        return kept, value
