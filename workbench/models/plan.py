"""Which layers to keep in fp32, and the model written so that they are."""

from __future__ import annotations

import math
import textwrap
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from numbers import Real
from typing import Any

from workbench.backends.choose import backend as choose
from workbench.backends.choose import device_of
from workbench.errors import KernelError, known_names, require
from workbench.files.paths import as_path
from workbench.models import measure
from workbench.models.graph import INPUT, Graph
from workbench.models.load import Sample, checked_model, measurable, samples
from workbench.models.run import Runs
from workbench.models.search import smallest_set
from workbench.models.steps import (
    EXACT,
    REFERENCE,
    Blobs,
    advance,
    for_case,
    model_options,
    operands_of,
    step,
)
from workbench.models.trace import percent
from workbench.numerics.precision import Precision, as_precision
from workbench.options import Options
from workbench.progress import progress_bar
from workbench.reports.report import UNSAVED, preformatted


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Plan:
    """Errors are the relative L2 of the worst output. If the target is not `met`, all layers are kept."""

    name: str
    options: Options
    backend: str
    device: str
    target: float
    keep: tuple[str, ...]
    error: float
    error_before: float
    layers: int  # that could be kept
    effects: dict[str, float]  # the output error with that layer alone at the precision
    arithmetic_share: float  # of the multiply-adds, in fp32
    weight_bytes: int
    weight_bytes_before: int
    runs: int
    versions: Mapping[str, str] = field(default_factory=dict, metadata=UNSAVED)  # from `load`

    @property
    def met(self) -> bool:
        return self.error <= self.target

    def to_dict(self) -> dict[str, Any]:
        values = {each.name: getattr(self, each.name) for each in fields(self) if not each.metadata}
        return {
            "model": values.pop("name"),
            "precision": str(values.pop("options").precision),
            "met": self.met,
            **values,
        }

    @property
    def headline(self) -> str:
        setting = f"{self.backend}, {self.options.precision}, target {100 * self.target:.3g}%"
        return f"PLAN  {self.name}   {setting}"

    def __str__(self) -> str:
        how = "emulated" if self.backend == REFERENCE.name else f"measured on {self.backend}"
        if not self.met:
            lines = [
                "The target cannot be met: with every layer in fp32 the error is"
                f" {percent(self.error)} ({how})."
            ]
        elif not self.keep:
            lines = [f"No layer needs fp32: the error is {percent(self.error)} ({how})."]
        else:
            lines = [
                f"keep {len(self.keep)} of {self.layers} layers in fp32: {', '.join(self.keep)}",
                f"output error: {percent(self.error_before)} -> {percent(self.error)} ({how})",
                f"cost: {self.arithmetic_share:.1%} of the multiply-adds in fp32;"
                f" weights in memory {self.weight_bytes_before:,} -> {self.weight_bytes:,} bytes",
            ]
        return f"{self.headline}\n" + textwrap.indent("\n".join(lines), "  ")

    __repr__ = __str__

    def _repr_html_(self) -> str:
        return preformatted(self)


def plan(
    model: Graph,
    inputs: Any,
    *,
    precision: str | Precision = "fp16s",
    target: float = 0.01,
    backend: Any = "reference",
    **options: Any,
) -> Plan:
    """A small set of layers to keep in fp32, so that no output's relative L2 error is over `target`.

    Every candidate is run on `backend`: with "ncnn", as the .param that `save_model` writes.
    """
    model, chosen = checked_model(model), choose(backend)
    require(
        isinstance(target, Real) and 0 <= float(target) < math.inf,
        f"target={target!r} must be a relative error, such as 0.01 for 1%.",
    )
    require(
        as_precision(precision).storage not in ("float32", "float64"),
        f"precision={precision!r} leaves nothing to keep in fp32.",
    )
    settings = model_options(chosen, {**options, "precision": precision})
    fed = measurable(samples(model, inputs))
    surveys = [_survey(model, sample, settings) for sample in fed]
    work, runs = surveys[0][1], Runs(model, fed, chosen, settings)
    errors: dict[frozenset[str], float] = {}
    with progress_bar(len(work), "Planning") as bar:

        def error(keep: frozenset[str]) -> float:
            if keep not in errors:
                errors[keep] = _error(
                    runs, keep, [exact for exact, _ in surveys], len(keep) == len(work)
                )
                bar.total = max(bar.total, len(errors) + 1)  # the search has no fixed length
                bar.update()
            return errors[keep]

        keep, effects = smallest_set(list(work), error, float(target))

    def weight_bytes(kept: frozenset[str]) -> int:
        every = sum(w.nbytes for node in model.nodes for w in node.weights.values())
        narrowed = (w for name in work.keys() - kept for w in model.node(name).stored_weights)
        return every - sum(
            w.nbytes - w.size * (1 if settings.declared.is_quantized else 2) for w in narrowed
        )

    return Plan(
        name=model.name,
        options=settings,
        backend=chosen.name,
        device=device_of(chosen),
        target=float(target),
        keep=tuple(name for name in work if name in keep),
        error=errors[keep],
        error_before=errors[frozenset()],
        layers=len(work),
        effects=effects,
        arithmetic_share=sum(work[name] for name in keep) / max(sum(work.values()), 1),
        weight_bytes=weight_bytes(keep),
        weight_bytes_before=weight_bytes(frozenset()),
        runs=len(errors),
    )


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
    return blobs, work


def _error(runs: Runs, keep: frozenset[str], exact: list[Blobs], is_last_resort: bool) -> float:
    try:
        outputs = runs.outputs(keep)
    except KernelError as error:
        # A kernel that crashes in 16 bits is one more reason to keep its layer in fp32.
        if is_last_resort or error.report.verdict == "skip":
            raise
        return math.inf
    return measure.worst_error(exact, outputs, runs.model.outputs)


def save_model(model: Graph, path: Any, *, plan: Plan | None = None) -> None:
    """An ncnn model as a .param and a .bin in which the plan's layers run in fp32.

    An ONNX model is written with every node named, for a converter to take `plan.keep`.
    """
    model, path = checked_model(model), as_path("path", path)
    require(
        plan is None or isinstance(plan, Plan), f"plan={repr(plan)[:80]} is not from wb.plan()."
    )
    if plan:
        known_names("layer in the plan", plan.keep, model.by_name)
        require(plan.met, "The plan does not meet its target, even with every layer in fp32.")
        require(
            not plan.options.declared.is_quantized,
            "An int8 plan is a what-if: the model has no scales to save. Leave plan.keep out when"
            " you quantise it, by deleting those lines from ncnn2table's table or as nodes_to_exclude.",
        )
    model.check_destination(path)
    model.save(path, plan.keep if plan else ())
