"""The outcome of tracing a model, as plain records."""

from __future__ import annotations

import math
import textwrap
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, fields
from typing import Any

from workbench.errors import known_names, require, whole_number
from workbench.models.graph import Graph
from workbench.models.load import Sample
from workbench.models.quantization import Quantization
from workbench.models.steps import EXACT, advance, operands_of, step
from workbench.numerics.arrays import Array, Shape
from workbench.numerics.formats import FLOAT16
from workbench.options import Options
from workbench.reports.report import UNSAVED, Report, preformatted
from workbench.testcases.case import Case

FAULTY = ("suspect", "fail", "crash")
VERDICTS = ("", "skip", "pass", "warn", *FAULTY)  # from best to worst
_LISTED = 3


@dataclass(frozen=True, eq=False, kw_only=True)
class Maps:
    """The size of an error, relative to the tensor's root mean square. Long axes are reduced."""

    channels: Array  # the root mean square of each
    overview: Array  # channel × row, by maximum
    plane: Array  # the worst channel
    worst: tuple[int, ...]  # channels, the worst first
    shape: Shape  # (channels, rows, columns) before reduction


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Row:
    """One layer. Errors are relative L2 against float64; docs/models.md defines each field."""

    name: str
    layer: str
    shape: Shape
    precision: str
    own_error: float
    accumulated_error: float
    weight_error: float
    activation_error: float
    low: float
    high: float
    accumulator: float
    peak: float
    underflow: float
    overflow: str = ""
    remedy: str = ""
    outliers: tuple[int, ...] = ()  # channels of the input of a product
    verdict: str = ""
    finding: str = ""
    energy: float  # of the exact output: the weight of a sample when errors are pooled
    own: Maps
    accumulated: Maps

    @property
    def weight_share(self) -> float:
        return _share(self.weight_error, self.activation_error)

    @property
    def activation_share(self) -> float:
        return _share(self.activation_error, self.weight_error)

    @property
    def sqnr(self) -> float:
        """In decibels, of the accumulated error."""
        return -20 * math.log10(self.accumulated_error) if self.accumulated_error else math.inf

    @property
    def headroom(self) -> float:
        """The factor by which values could grow and still fit float16."""
        largest = max(self.peak, self.accumulator)
        return FLOAT16.largest / largest if largest else math.inf

    @property
    def worst_channels(self) -> tuple[int, ...]:
        return self.own.worst

    @property
    def headline(self) -> str:
        text = (
            f"{self.layer} {self.name} {self.shape}, {self.precision}: own error {percent(self.own_error)}"
            f" ({self.weight_share:.0%} from weights), accumulated {percent(self.accumulated_error)}"
        )
        return "; ".join(
            filter(None, [text, self.overflow and f"{self.overflow} overflow", self.verdict])
        )

    def __repr__(self) -> str:
        numbers = (
            f"values from {self.low:.4g} to {self.high:.4g}; headroom {times(self.headroom)};"
            f" underflow {self.underflow:.2%}; SQNR {self.sqnr:.1f} dB; worst channels {self.worst_channels}"
        )
        numbers += f"; outlier input channels {self.outliers}" * bool(self.outliers)
        return "\n  ".join(filter(None, [self.headline, numbers, self.remedy, self.finding]))

    def to_dict(self) -> dict[str, Any]:
        stored = [
            each.name for each in fields(self) if each.name not in ("energy", "own", "accumulated")
        ]
        derived = ["weight_share", "activation_share", "sqnr", "headroom", "worst_channels"]
        return {name: getattr(self, name) for name in stored[:6] + derived + stored[6:]}


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Trace:
    """A row for each layer. `model` and `inputs` are live, and absent from a saved trace."""

    name: str
    options: Options
    backend: str
    device: str
    rows: tuple[Row, ...]
    output_errors: dict[str, float]
    reports: dict[str, Report] = field(default_factory=dict)  # of the first few faulty layers
    notes: tuple[str, ...] = ()
    quantization: Quantization | None = None
    keep: tuple[str, ...] = ()
    # The layers that ran in fp32 to get past overflows, and the output error with every remedy.
    mended: tuple[str, ...] = ()
    mended_error: float | None = None
    versions: Mapping[str, str] = field(default_factory=dict, metadata=UNSAVED)  # from `load`
    model: Graph | None = field(default=None, metadata=UNSAVED)
    inputs: tuple[Sample, ...] | None = field(default=None, metadata=UNSAVED)

    def __iter__(self) -> Iterator[Row]:
        return iter(self.rows)

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, name: str) -> Row:
        by_name = {row.name: row for row in self.rows}
        known_names("layer name", [name], by_name)
        return by_name[name]

    @property
    def error(self) -> float:
        """The relative L2 error of the worst output."""
        return max(self.output_errors.values())

    @property
    def precision(self) -> str:
        return str(self.quantization or self.options.precision)

    @property
    def first_overflow(self) -> str | None:
        return next((row.name for row in self.rows if row.overflow), None)

    @property
    def first_fault(self) -> str | None:
        """The first layer whose output rounding does not explain."""
        return next((row.name for row in self.rows if row.verdict in FAULTY), None)

    def case(self, name: str, sample: int = 0) -> Case:
        """A layer with its weights and its clean inputs; for a faulty one, those that it failed on."""
        self[name]
        if name in self.reports and not sample and (failed := self.reports[name].case):
            return failed
        require(
            self.model and self.inputs,
            "A saved trace has no model: trace it again for a layer's case. For a submodule, use"
            " wb.case(submodule, x).",
        )
        assert self.model and self.inputs
        count = len(self.inputs)
        require(
            whole_number("sample", sample, 0) < count, f"sample={sample} must be under {count}."
        )
        blobs, wanted = dict(self.inputs[sample]), self.model.node(name)
        for node in self.model.nodes[: self.model.nodes.index(wanted)]:
            advance(self.model, node, blobs, step(node, operands_of(node, blobs), EXACT))
        operands = operands_of(wanted, blobs)
        with wanted.located():
            return wanted.case(
                [x.astype("float32" if x.dtype.kind == "f" else x.dtype) for x in operands]
            )

    def to_frame(self) -> Any:
        import pandas

        return pandas.DataFrame([row.to_dict() for row in self.rows])

    def to_dict(self) -> dict[str, Any]:
        return {
            "model": self.name,
            "precision": self.precision,
            "backend": self.backend,
            **{
                name: getattr(self, name)
                for name in (
                    "device",
                    "error",
                    "output_errors",
                    "first_overflow",
                    "first_fault",
                    "keep",
                    "mended",
                    "mended_error",
                    "notes",
                )
            },
            "layers": [row.to_dict() for row in self.rows],
        }

    @property
    def headline(self) -> str:
        return f"TRACE  {self.name}, {len(self)} layers   {self.backend}, {self.precision}"

    def __str__(self) -> str:
        worst = max(self.output_errors, key=lambda name: self.output_errors[name])
        lines = [f"output error: {percent(self.error)} in {worst}"]
        if self.mended_error not in (None, self.error):
            lines[0] += f"; with the remedies below, {percent(self.mended_error or 0)}"
        if self.keep:
            lines.append(f"{len(self.keep)} kept in fp32")
        overflows = [row for row in self.rows if row.overflow]
        for index, row in enumerate(overflows[:_LISTED]):
            place = f"{row.layer} {row.name}, in its {row.overflow}"
            lines.append(f"{'next' if index else 'first'} overflow: {place}. {row.remedy}".strip())
        if self.first_fault is not None:
            row = self[self.first_fault]
            lines.append(f"first fault: {row.layer} {row.name} ({row.verdict}). {row.finding}")
        elif judged := sum(row.verdict in ("pass", "warn") for row in self.rows):
            lines.append(
                f"no fault: rounding explains each of the {judged} layers that were judged"
            )
        finite = (row for row in self.rows if math.isfinite(row.own_error))
        for row in sorted(finite, key=lambda row: -row.own_error)[:_LISTED]:
            if row.own_error:
                lines.append(
                    f"own error {percent(row.own_error)}: {row.layer} {row.name}"
                    f" ({row.weight_share:.0%} from weights)"
                )
        if self.quantization or self.options.declared.is_quantized:
            uneven = sorted((row for row in self.rows if row.outliers), key=lambda x: -x.own_error)
            lines += [
                f"outlier channels in the input of {row.layer} {row.name}: {row.outliers}"
                for row in uneven[:_LISTED]
            ]
        if any(row.own_error for row in self.rows):
            lines.append("a layer's own error is not its effect on the output: wb.plan gives that")
        tightest = min(self.rows, key=lambda row: row.headroom)
        lines.append(
            f"least headroom to 65504: {times(tightest.headroom)} in {tightest.layer} {tightest.name}"
        )
        return f"{self.headline}\n" + textwrap.indent("\n".join([*lines, *self.notes]), "  ")

    __repr__ = __str__

    def _repr_html_(self) -> str:
        return preformatted(self)


def percent(error: float) -> str:
    return f"{float(f'{100 * error:.2g}'):g}%" if math.isfinite(error) else "not finite"


def times(factor: float) -> str:
    return f"{factor:,.0f}×" if 100 <= factor < 1e9 else f"{factor:.2g}×"


def _share(part: float, other: float) -> float:
    if math.isinf(part) or math.isinf(other):
        return math.isinf(part) / (math.isinf(part) + math.isinf(other))
    return (part / math.hypot(part, other)) ** 2 if part else 0.0
