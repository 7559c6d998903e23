"""The explorer: controls that make a case, a pack × precision grid, and the chosen cell's heatmaps."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import ipywidgets as widgets

from workbench.backends.base import Backend
from workbench.backends.choose import NAMED
from workbench.backends.choose import backend as choose
from workbench.layers.registry import layer_names
from workbench.numerics.precision import FLOAT_PRECISIONS, PRECISIONS
from workbench.options import PACKS, Options
from workbench.progress import progress_bar
from workbench.reports.report import Report
from workbench.reports.results import VERDICT_COLOURS, Sweep
from workbench.testcases.case import Case, case, cases
from workbench.testcases.data import GENERATORS
from workbench.testcases.text import params_text, parse_params, parse_shapes, shapes_text
from workbench.verdict.check import checked
from workbench.verdict.judge import judge
from workbench.verdict.trial import Trial
from workbench.views.mosaic import worst_report
from workbench.views.report_view import LABELLED, Controls, ReportView

_AS_GIVEN = "as given"
_GIVEN_OUTPUTS = "given outputs"  # not None, which a dropdown shows as no choice


def _dropdown(name: str, options: Sequence[Any], width: int) -> Any:
    return widgets.Dropdown(
        description=name, options=options, layout={"width": f"{width}px"}, **LABELLED
    )


def _text(name: str, width: int) -> Any:
    return widgets.Text(
        description=name, continuous_update=False, layout={"width": f"{width}px"}, **LABELLED
    )


class KernelExplorer(Controls):
    """A result opens on its worst cell and runs nothing until asked. A case fills its whole grid."""

    def __init__(self, thing: Case | Report | Sweep, backends: Sequence[Any]) -> None:
        super().__init__()
        given = (
            [] if isinstance(thing, Case) else [thing] if isinstance(thing, Report) else list(thing)
        )
        self.view = ReportView()
        if not isinstance(thing, Case) and not (given and given[0].case):
            self.children = [self.view]
            self.view.show(given[0] if given else Report(verdict="skip"))
            return
        own = [choose(each) for each in backends]
        first = (
            worst_report(given)
            if given
            else Report(verdict="skip", backend=(*own, NAMED["numba"])[0])
        )
        self.case: Case = first.case or thing  # type: ignore[assignment]
        self.first, self.options, self.settings = first, first.options, first.settings
        self.given = {(each.case, each.backend, each.options): each for each in given}
        self.fresh: dict[Any, Report] = {}  # of the present case only, so that memory stays level
        self.shared: dict[Any, Any] = {}
        self._build([*own, *(each.backend for each in given), *NAMED.values()], given)
        # The widget shows only once it is made, and a case's first grid may take twenty builds.
        with self.updating(), progress_bar(len(self.cells) - 1, "grid") as self.bar:
            self.backend.value, self.pack.value = (
                first.backend or _GIVEN_OUTPUTS,
                first.options.pack,
            )
            self.precision.value, self.variant.value = (
                first.options.precision,
                _variant(first) if given else None,
            )
            self._open(self.case)

    @property
    def report(self) -> Report:
        """The one on show."""
        return self.view.report

    def __repr__(self) -> str:
        return f"<Explorer: {self.report.headline}>"

    def _build(self, backends: list[Backend | None], given: list[Report]) -> None:
        variants = dict.fromkeys(map(_variant, given))
        labels = [f"{i}: {c!r} {o.changed() or ''}" for i, (c, o) in enumerate(variants)]
        self.variant = _dropdown("case", list(zip(labels, variants, strict=True)), 980)
        self.variant.layout.max_width = "98%"
        self.variant.layout.display = None if len(variants) > 1 else "none"
        self.layer = _dropdown(
            "layer", sorted({*layer_names(), *(c.layer for c, _ in variants), self.case.layer}), 230
        )
        self.shape, self.params = _text("shape", 200), _text("parameters", 542)
        self.data = _dropdown("data", [*GENERATORS, _AS_GIVEN], 150)
        named = [(_backend_label(each), each or _GIVEN_OUTPUTS) for each in dict.fromkeys(backends)]
        self.backend = _dropdown("back end", named, 230)
        precisions = dict.fromkeys([*PRECISIONS, *(each.options.precision for each in given)])
        self.pack, self.precision = (
            _dropdown("pack", PACKS, 110),
            _dropdown("precision", [(str(each), each) for each in precisions], 160),
        )
        self.cells = {
            (pack, precision): self._cell(pack, precision)
            for pack in PACKS
            for precision in FLOAT_PRECISIONS
        }
        labels_and_cells = [widgets.Label(each) for each in ("", *FLOAT_PRECISIONS)]
        for pack in PACKS:
            labels_and_cells += [
                widgets.Label(f"pack {pack}"),
                *(self.cells[pack, p] for p in FLOAT_PRECISIONS),
            ]
        grid = widgets.GridBox(
            labels_and_cells,
            layout={
                "grid_template_columns": "repeat(6, 72px)",
                "justify_items": "center",
                "flex": "none",
            },
        )
        choices = widgets.VBox(
            [
                widgets.HBox([self.data, self.backend]),
                widgets.HBox([self.pack, self.precision]),
                self.message,
            ],
            layout={"width": "540px"},
        )
        self.children = [
            self.variant,
            widgets.HBox([self.layer, self.shape, self.params]),
            widgets.HBox([choices, grid]),
            self.view,
        ]
        self.on_change(self._variant_chosen, self.variant)
        self.on_change(lambda: self._open(cases(self.layer.value)[0]), self.layer)
        self.on_change(lambda: self._open(self._typed_case()), self.shape, self.params, self.data)
        self.on_change(self._show, self.backend, self.pack, self.precision)

    def _cell(self, pack: int, precision: str) -> Any:
        def clicked(button: Any) -> None:
            with self.updating():
                self.pack.value, self.precision.value = pack, precision
                self._show()

        button = widgets.Button(
            tooltip=f"pack {pack}, {precision}",
            layout={"width": "68px", "margin": "1px", "padding": "0"},
        )
        button.style.text_color = "black"
        button.on_click(clicked)
        return button

    def _variant_chosen(self) -> None:
        chosen, self.options = self.variant.value
        self._open(chosen)

    def _typed_case(self) -> Case:
        old, inputs = self.case, list[Any](parse_shapes(self.shape.value))
        keywords = {
            name: old.given[name] for name in ("weights", "reference", "data") if name in old.given
        }
        if self.data.value != _AS_GIVEN:
            keywords["data"] = self.data.value
        elif tuple(inputs) == old.input_shapes:
            inputs = list(old.given_inputs)
        return case(old.layer, *inputs, **keywords | parse_params(self.params.value))

    def _open(self, chosen: Case) -> None:
        self.case, self.fresh, self.shared = chosen, {}, {}
        self.layer.value, self.shape.value = chosen.layer, shapes_text(chosen)
        self.params.value, data = params_text(chosen), chosen.given.get("data", "uniform")
        is_drawn = all(isinstance(each, tuple) for each in chosen.given_inputs) and isinstance(
            data, str
        )
        self.data.value = data if is_drawn else _AS_GIVEN
        self._show()

    def _key(self, pack: int, precision: str) -> tuple[Case, Backend | None, Options]:
        backend = None if self.backend.value == _GIVEN_OUTPUTS else self.backend.value
        return self.case, backend, replace(self.options, pack=pack, precision=precision)

    def _checked(self, key: tuple[Case, Backend | None, Options]) -> Report:
        chosen, backend, options = key
        if backend is None and chosen is self.first.case and self.first.actual:
            return judge(chosen, self.first.actual, **self.settings, **vars(options))
        if backend is None:
            return Report(
                verdict="skip", case=chosen, options=options, summary="Choose a back end."
            )
        return checked(Trial(chosen, options, backend, self.shared), self.settings)

    def _show(self) -> None:
        selected = self.pack.value, self.precision.value
        key = self._key(*selected)
        report = self.given.get(key)
        # A sweep drops passing tensors. Running again brings the other planes back.
        if report is None or (report.kept and report.backend and not report.backend.is_record):
            report = self._checked(key)
        if key in self.given and report.verdict != self.given[key].verdict:
            report = self.given[key]
        self.view.show(report)
        self.fresh[key] = report.without_tensors()
        fills = not any(known[:2] == key[:2] for known in self.given)
        for cell in self.cells:
            self._paint(cell, selected)
        for cell in self.cells:
            if fills and self._key(*cell) not in self.fresh:
                self.fresh[self._key(*cell)] = self._checked(self._key(*cell)).without_tensors()
                self._paint(cell, selected)
                self.bar.update()  # it does nothing once it has closed

    def _paint(self, cell: tuple[int, str], selected: tuple[int, str]) -> None:
        key, button = self._key(*cell), self.cells[cell]
        report = self.given.get(key) or self.fresh.get(key)
        button.description = report.verdict if report else "…"
        button.style.button_color = VERDICT_COLOURS[report.verdict if report else "skip"]
        button.style.font_weight = "bold" if cell == selected else "normal"
        button.layout.border = f"2px solid {'black' if cell == selected else 'transparent'}"


def _variant(report: Report) -> tuple[Any, Options]:
    """All that tells a sweep's cells apart, other than back end, pack and precision."""
    return report.case, replace(report.options, pack=1, precision="fp32")


def _backend_label(backend: Backend | None) -> str:
    device = getattr(backend, "device", None)
    return _GIVEN_OUTPUTS if backend is None else backend.name + (f" ({device})" if device else "")
