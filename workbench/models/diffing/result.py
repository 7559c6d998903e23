"""The outcome of comparing two models, as plain records."""

from __future__ import annotations

import textwrap
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from workbench.errors import known_names
from workbench.models.trace import Maps, percent
from workbench.numerics.arrays import Shape
from workbench.reports.report import UNSAVED, preformatted

_LISTED = 5


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Pair:
    """A layer of the converted model, and the source's layer that gives the same tensor."""

    name: str
    layer: str
    source: str
    shape: Shape
    own_error: float | None  # on the source's values; None after a divergence
    accumulated_error: float
    effect: float | None = None  # the output error that its own error causes alone
    outliers: tuple[int, ...] = ()
    own: Maps
    accumulated: Maps

    @property
    def headline(self) -> str:
        own = "" if self.own_error is None else f"own error {percent(self.own_error)}, "
        return (
            f"{self.layer} {self.name} {self.shape} against {self.source}:"
            f" {own}accumulated {percent(self.accumulated_error)}"
        )

    def __repr__(self) -> str:
        return self.headline

    def to_dict(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if not isinstance(value, Maps)}


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Diff:
    """Errors are relative L2 against the source, with both models computed in float64."""

    source: str
    name: str
    layers: int
    rows: tuple[Pair, ...]
    output_errors: dict[str, float]
    first_divergence: str | None = None
    finding: str = ""
    suspects: tuple[str, ...] = ()  # where the source has no layer between them to compare with
    shown: str | None = None  # the row at the divergence, or just after it
    narrowed: dict[str, int] = field(default_factory=dict)  # weight tensors, by what was done
    narrowing_cost: float = 0.0
    notes: tuple[str, ...] = ()
    versions: Mapping[str, str] = field(default_factory=dict, metadata=UNSAVED)  # from `load`

    def __iter__(self) -> Iterator[Pair]:
        return iter(self.rows)

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, name: str) -> Pair:
        by_name = {row.name: row for row in self.rows}
        known_names("paired layer", [name], by_name)
        return by_name[name]

    @property
    def error(self) -> float:
        """Of the worst output."""
        return max(self.output_errors.values(), default=float("inf"))

    @property
    def losses(self) -> tuple[Pair, ...]:
        """The quantised layers that cost the output most, the worst first."""
        measured = (row for row in self.rows if row.effect is not None)
        return tuple(sorted(measured, key=lambda row: -(row.effect or 0)))

    def to_frame(self) -> Any:
        import pandas

        return pandas.DataFrame([row.to_dict() for row in self.rows])

    def to_dict(self) -> dict[str, Any]:
        left_out = ("name", "rows", "versions", "shown", "layers")
        return {
            "model": self.name,
            "error": self.error,
            **{key: value for key, value in vars(self).items() if key not in left_out},
            "layers": [row.to_dict() for row in self.rows],
        }

    @property
    def headline(self) -> str:
        return (
            f"DIFF  {self.name} against {self.source}   {len(self)} of {self.layers} layers paired"
        )

    def __str__(self) -> str:
        lines = []
        if self.output_errors:
            worst = max(self.output_errors, key=lambda name: self.output_errors[name])
            error = percent(self.error)
            lines.append(
                f"output error: {error} in {worst}"
                if self.error < float("inf")
                else f"the output {worst} resembles none of the source's"
            )
        if self.first_divergence is None:
            lines.append("no divergence" + ", beyond what quantising costs" * bool(self.losses))
        else:
            lines.append(f"first divergence: {self.first_divergence}. {self.finding}")
        if self.suspects:
            more = ", ..." * (len(self.suspects) > 12)
            lines.append(f"it is in one of: {', '.join(self.suspects[:12])}{more}")
        if self.narrowed:
            done = ", ".join(f"{count} {how}" for how, count in self.narrowed.items())
            lines.append(f"weight tensors: {done}. That costs {percent(self.narrowing_cost)}.")
        for row in self.losses[:_LISTED]:
            outliers = f"; outlier channels {row.outliers}" if row.outliers else ""
            lines.append(
                f"quantising costs the output {percent(row.effect or 0)} at {row.layer} {row.name}"
                f" (the source's {row.source}; own error {percent(row.own_error or 0)}{outliers})"
            )
        return f"{self.headline}\n" + textwrap.indent("\n".join([*lines, *self.notes]), "  ")

    __repr__ = __str__

    def _repr_html_(self) -> str:
        return preformatted(self)
