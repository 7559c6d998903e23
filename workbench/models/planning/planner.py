"""`plan`: from a model and a target to the layers to keep."""

import math
from collections.abc import Callable
from numbers import Real
from typing import Any

from workbench.backends.choose import backend as choose
from workbench.errors import require
from workbench.models.load import checked_model, is_module, measurable, samples
from workbench.models.plan import Plan
from workbench.models.planning.graphs import GraphSubject
from workbench.models.planning.measures import Measure, Metric
from workbench.models.planning.subject import Subject
from workbench.models.planning.trials import Trials
from workbench.models.planning.units import layers_of, levels_for
from workbench.models.quantization import Quantization, for_model, quantization_for
from workbench.models.steps import REFERENCE, model_options
from workbench.numerics.precision import Precision, as_precision
from workbench.options import Options
from workbench.progress import progress_bar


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
    measure = Measure(metric, subject.exact, float(target))
    unseen = None if holdout is None else on(holdout)
    with progress_bar(len(subject.work), "Planning") as bar:
        trials = Trials(subject, measure, float(target), bar)
        for units in levels_for(subject, groups, candidates):
            subject.prepare(units)
            if trials.meets(layers_of(units, units)):
                break
        effects = {unit: trials.effect(layers) for unit, layers in units.items()}
        kept, value = trials.confirmed(units, effects)
        before = trials.real(frozenset())
    layers, held_out = layers_of(units, kept), None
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
        higher_is_better=measure.higher_is_better,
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
        runs=trials.runs,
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
    from workbench.models.modules.calibration import for_module
    from workbench.models.modules.calls import calls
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
