"""Which layers to keep in fp32, and the model written so that they are."""

from __future__ import annotations

import math
import textwrap
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any

from workbench.entry import entry_point
from workbench.errors import known_names, require
from workbench.files.paths import as_path
from workbench.models.graph import Graph
from workbench.models.load import checked_model, is_module
from workbench.models.quantization import Quantization
from workbench.models.steps import REFERENCE
from workbench.models.trace import percent
from workbench.options import Options
from workbench.reports.report import UNSAVED, preformatted

_LISTED = 40


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Plan:
    """Errors are the relative L2 of the worst output, or values of the metric.

    If the target is not `met`, all the candidates are kept.
    """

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
    quantization: Quantization | None = None
    metric: str = ""
    higher_is_better: bool = False
    groups: dict[str, tuple[str, ...]] = field(default_factory=dict)
    holdout_error: float | None = None
    fingerprint: str = ""  # of the model
    notes: tuple[str, ...] = ()
    versions: Mapping[str, str] = field(default_factory=dict, metadata=UNSAVED)  # from `load`

    @property
    def met(self) -> bool:
        return self._meets(self.error)

    def _meets(self, value: float) -> bool:
        return value >= self.target if self.higher_is_better else value <= self.target

    @property
    def precision(self) -> str:
        return str(self.quantization or self.options.precision)

    @property
    def kept_units(self) -> tuple[str, ...]:
        """The groups, and the layers in no group, that are kept."""
        owners = {name: group for group, names in self.groups.items() for name in names}
        return tuple(dict.fromkeys(owners.get(name, name) for name in self.keep))

    @entry_point
    def apply(self, module: Any) -> Any:
        """A copy of the module at the plan's precision, with the kept submodules in float32."""
        require(is_module(module), "apply takes a torch.nn.Module. For a file, use wb.save_model.")
        from workbench.models.modules.narrowing import applied, fingerprint

        self._check(type(module).__name__, fingerprint(module))
        return applied(module, self.options, self.quantization, self.keep)

    def _check(self, name: str, fingerprint: str) -> None:
        require(
            self.fingerprint in ("", fingerprint),
            f"The plan was made for another model, {self.name}: its layers or weights are not"
            f" those of this {name}.",
        )
        require(self.met, "The plan does not meet its target, even with every candidate in fp32.")

    def to_dict(self) -> dict[str, Any]:
        values = {each.name: getattr(self, each.name) for each in fields(self) if not each.metadata}
        del values["options"], values["quantization"]
        return {"model": values.pop("name"), "precision": self.precision, "met": self.met, **values}

    @property
    def headline(self) -> str:
        target = f"{100 * self.target:.3g}%"
        if self.metric:
            target = f"{self.metric} {'≥' if self.higher_is_better else '≤'} {self.target:g}"
        return f"PLAN  {self.name}   {self.backend}, {self.precision}, target {target}"

    def _worded(self, value: float) -> str:
        return f"{value:.6g}" if self.metric and math.isfinite(value) else percent(value)

    def __str__(self) -> str:
        how = "emulated" if self.backend == REFERENCE.name else f"measured on {self.backend}"
        what, after = self.metric or "error", f"{self._worded(self.error)} ({how})"
        if not self.met:
            lines = [
                f"The target cannot be met: with every candidate in fp32 the {what} is {after}."
            ]
        elif not self.keep:
            lines = [f"No layer needs fp32: the {what} is {after}."]
        else:
            units = self.kept_units
            names = ", ".join(units[:_LISTED]) + ", ..." * (len(units) > _LISTED)
            grouped = f", in {len(units)} of {len(self.effects)} groups" * bool(self.groups)
            lines = [
                f"keep {len(self.keep)} of {self.layers} layers in fp32{grouped}: {names}",
                f"output {what}: {self._worded(self.error_before)} -> {after}",
                f"cost: {self.arithmetic_share:.1%} of the multiply-adds in fp32;"
                f" weights in memory {self.weight_bytes_before:,} -> {self.weight_bytes:,} bytes",
            ]
        if self.holdout_error is not None:
            verb = "meets" if self._meets(self.holdout_error) else "misses"
            lines.append(
                f"on the held-out samples: {self._worded(self.holdout_error)}, which {verb} the target"
            )
        return f"{self.headline}\n" + textwrap.indent("\n".join([*lines, *self.notes]), "  ")

    __repr__ = __str__

    def _repr_html_(self) -> str:
        return preformatted(self)


def save_model(model: Graph, path: Any, *, plan: Plan | None = None) -> None:
    """An ncnn model as a .param and a .bin in which the plan's layers run in fp32.

    An ONNX model is written with every node named, for a converter to take `plan.keep`.
    """
    require(not is_module(model), "For a module, plan.apply(module) gives the planned copy.")
    model, path = checked_model(model), as_path("path", path)
    require(
        plan is None or isinstance(plan, Plan), f"plan={repr(plan)[:80]} is not from wb.plan()."
    )
    if plan:
        known_names("layer in the plan", plan.keep, model.by_name)
        plan._check(model.name, model.fingerprint)
        require(
            plan.quantization is None,
            f"A plan for {plan.precision} is a what-if. Leave plan.keep out when you quantise.",
        )
        require(
            not plan.options.declared.is_quantized,
            "An int8 plan is a what-if: the model has no scales to save. Leave plan.keep out when"
            " you quantise it, by deleting those lines from ncnn2table's table or as nodes_to_exclude.",
        )
    model.check_destination(path)
    model.save(path, plan.keep if plan else ())
