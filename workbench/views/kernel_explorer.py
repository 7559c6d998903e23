"""The explorer: controls that make a case, a pack × precision grid, and the chosen cell's heatmaps."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import ipywidgets as widgets

from workbench.backends.base import Backend
from workbench.backends.choose import NAMED
from workbench.backends.choose import backend as choose
from workbench.errors import require
from workbench.layers.registry import layer_names
from workbench.numerics.precision import FLOAT_PRECISIONS, FORMAT_PRECISIONS, PRECISIONS
from workbench.options import PACKS, Options
from workbench.progress import progress_bar
from workbench.reports.report import Report
from workbench.reports.results import VERDICT_COLOURS, Sweep
from workbench.testcases.case import Case, case, cases
from workbench.testcases.data import GENERATORS
from workbench.testcases.function_case import FunctionCase
from workbench.testcases.text import params_text, parse_params, parse_shapes, shapes_text
from workbench.verdict.check import checked
from workbench.verdict.judge import judge
from workbench.verdict.trial import Trial
from workbench.views.controls import Controls, labelled, row
from workbench.views.mosaic import worst_report
from workbench.views.report_view import ReportView
from workbench.views.still import display_with_still
from workbench.views.words import WORDS

_AS_GIVEN = "as given"
_INK = "var(--jp-brand-color1, blue)"
_GIVEN_OUTPUTS = "given outputs"  # not None, which a dropdown shows as no choice


def _dropdown(name: str, options: Sequence[Any], width: int) -> Any:
    return labelled(widgets.Dropdown, name, width, options=options)


def _text(name: str, width: int) -> Any:
    return labelled(widgets.Text, name, width, continuous_update=False)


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
            self.view.load(given[0] if given else Report(verdict="skip"))
            self.view.reveal()
            return
        own = [choose(each) for each in backends]
        first = (
            worst_report(given)
            if given
            else Report(verdict="skip", backend=(*own, NAMED["numba"])[0])
        )
        self.opened: Any = None  # what `_described` gives while the controls show `self.case`
        self.case: Case = first.case or thing  # type: ignore[assignment]
        self.start = self.case
        self.first, self.options, self.settings = first, first.options, first.settings
        self.given = {(each.case, each.backend, each.options): each for each in given}
        self.fresh: dict[Any, Report] = {}  # of the present case only, so that memory stays level
        self.shared: dict[Any, Any] = {}
        self._build([*own, *(each.backend for each in given), *NAMED.values()], given)
        with self.updating():
            self.backend.value, self.pack.value = (
                first.backend or _GIVEN_OUTPUTS,
                first.options.pack,
            )
            self.precision.value = first.options.precision
            self._open(self.case)
        # The widget shows only once it is made, and a case's first grid may take twenty builds.
        with progress_bar(len(self.cells) - 1, "grid") as self.bar:
            self.refresh()

    @property
    def report(self) -> Report | None:
        """The one on show, if one is."""
        return None if self.view.layout.visibility else self.view.report

    def __repr__(self) -> str:
        return f"<Explorer: {self.view.report.headline}>"

    def _ipython_display_(self) -> None:
        display_with_still(self, [self.view.image])

    def _build(self, backends: list[Backend | None], given: list[Report]) -> None:
        variants = dict.fromkeys(map(_variant, given))
        labels = [f"{i}: {c!r} {o.changed() or ''}" for i, (c, o) in enumerate(variants)]
        self.variant = _dropdown("case", list(zip(labels, variants, strict=True)), 980)
        self.variants = list(variants)
        self.variant.layout.display = None if len(variants) > 1 else "none"
        self.layer = _dropdown(
            "layer", sorted({*layer_names(), *(c.layer for c, _ in variants), self.case.layer}), 230
        )
        self.shape, self.params = _text("shape", 200), _text("parameters", 542)
        self.data = _dropdown("data", [*GENERATORS, _AS_GIVEN], 150)
        named = [(_backend_label(each), each or _GIVEN_OUTPUTS) for each in dict.fromkeys(backends)]
        self.backend = _dropdown("back end", named, 230)
        precisions = dict.fromkeys(
            [*PRECISIONS, *FORMAT_PRECISIONS, *(each.options.precision for each in given)]
        )
        self.pack, self.precision = (
            _dropdown("pack", PACKS, 110),
            _dropdown("precision", [(str(each), each) for each in precisions], 160),
        )
        self.cells = {
            (pack, precision): self._cell(pack, precision)
            for pack in PACKS
            for precision in FLOAT_PRECISIONS
        }
        labels_and_cells = [
            widgets.Label(each, tooltip=WORDS.get(each)) for each in ("", *FLOAT_PRECISIONS)
        ]
        for pack in PACKS:
            labels_and_cells += [
                widgets.Label(f"pack {pack}", tooltip=WORDS["pack"]),
                *(self.cells[pack, p] for p in FLOAT_PRECISIONS),
            ]
        grid = widgets.GridBox(
            labels_and_cells,
            layout={
                "grid_template_columns": "repeat(6, minmax(0, 1fr))",
                "grid_gap": "2px",
                "justify_items": "center",
                "flex": "0 1 432px",
            },
        )
        self.message.layout.min_height = "2em"
        choices = widgets.VBox(
            [row(self.data, self.backend), row(self.pack, self.precision), self.message],
            layout={"flex": "1 1 390px", "max_width": "540px"},
        )
        self.children = [
            self.variant,
            row(self.layer, self.shape, self.params),
            row(choices, grid),
            self.view,
        ]
        self.on_change(self.variant, first=self._variant_chosen)
        self.on_change(self.layer, first=self._layer_chosen)
        self.on_change(self.shape, self.params, self.data, self.backend, self.pack, self.precision)

    def _cell(self, pack: int, precision: str) -> Any:
        def clicked(button: Any) -> None:
            with self.updating():
                self.pack.value, self.precision.value = pack, precision
            self.refresh()

        button = widgets.Button(
            tooltip=f"pack {pack}, {precision}",
            layout={"width": "100%", "margin": "0", "padding": "0"},
        )
        button.style.text_color = "black"
        button.on_click(clicked)
        return button

    def _variant_chosen(self) -> None:
        if self.variant.value:
            chosen, self.options = self.variant.value
            self._open(chosen)

    def _layer_chosen(self) -> None:
        layer = self.layer.value
        known = [self.start, *(each for each, _ in self.variants)]
        # An operator of the user's own has no samples.
        own = [each for each in known if each.layer == layer and layer not in layer_names()]
        self._open((own or cases(layer))[0])

    def _described(self) -> tuple[Any, ...]:
        """The controls that say which case it is."""
        return tuple(
            each.value for each in (self.variant, self.layer, self.shape, self.params, self.data)
        )

    def _typed_case(self) -> Case:
        old, inputs = self.case, list[Any](parse_shapes(self.shape.value))
        if isinstance(old, FunctionCase):
            old = old if self.data.value == _AS_GIVEN else old.generated(data=self.data.value)
            return old.replace(inputs=inputs, **parse_params(self.params.value))
        keywords = {
            name: old.given[name] for name in ("weights", "reference", "data") if name in old.given
        }
        if self.data.value != _AS_GIVEN:
            keywords["data"] = self.data.value
        elif tuple(inputs) == old.input_shapes:
            inputs = list(old.given_inputs)
        return case(old.layer, *inputs, **keywords | parse_params(self.params.value))

    def _open(self, chosen: Case) -> None:
        self.opened = None
        self.case, self.fresh, self.shared = chosen, {}, {}
        self.layer.value, self.shape.value = chosen.layer, shapes_text(chosen)
        self.params.value, data = params_text(chosen), chosen.given.get("data", "uniform")
        is_drawn = all(isinstance(each, tuple) for each in chosen.given_inputs) and isinstance(
            data, str
        )
        self.data.value = data if is_drawn else _AS_GIVEN
        variant = chosen, replace(self.options, pack=1, precision="fp32")
        self.variant.value = variant if variant in self.variants else None
        self.opened = self._described()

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

    def withdraw(self) -> None:
        self.view.hide()
        self._paint()

    def steps(self) -> Iterator[str]:
        if self._described() != self.opened:
            with self.updating():
                self._follow_controls()
        key = self._key(self.pack.value, self.precision.value)
        report = self.given.get(key)
        # A sweep drops passing tensors. Running again brings the other planes back.
        if report is None or (report.kept and report.backend and not report.backend.is_record):
            report = self._checked(key)
        if key in self.given and report.verdict != self.given[key].verdict:
            report = self.given[key]
        self.fresh[key] = report.without_tensors()
        self.view.load(report)
        yield "Working…"
        self.view.reveal()
        self._paint()
        if any(known[:2] == key[:2] for known in self.given):
            return
        for number, each in enumerate([self._key(*cell) for cell in self.cells], 1):
            if each not in self.fresh:
                yield f"Filling the grid: {number} of {len(self.cells)}…"
                self.fresh[each] = self._checked(each).without_tensors()
                self._paint()
                self.bar.update()  # it does nothing once it has closed

    def _follow_controls(self) -> None:
        if self.layer.value != self.case.layer:  # that choice was interrupted
            self._layer_chosen()
        elif self.opened and self.variant.value not in (None, self.opened[0]):
            self._variant_chosen()
        else:
            typed = self._described()
            chosen = self._typed_case()
            # Unless more has been typed meanwhile, which the case's own text would overwrite.
            require(typed == self._described(), "The controls have changed.")
            self._open(chosen)

    def _paint(self) -> None:
        is_current = self._described() == self.opened
        for cell, button in self.cells.items():
            key, is_chosen = self._key(*cell), cell == (self.pack.value, self.precision.value)
            report = (self.given.get(key) or self.fresh.get(key)) if is_current else None
            button.description = report.verdict if report else "…"
            button.style.button_color = VERDICT_COLOURS[report.verdict if report else "skip"]
            button.style.font_weight = "bold" if is_chosen else "normal"
            button.layout.border = f"2px solid {_INK if is_chosen else 'transparent'}"


def _variant(report: Report) -> tuple[Any, Options]:
    """All that tells a sweep's cells apart, other than back end, pack and precision."""
    return report.case, replace(report.options, pack=1, precision="fp32")


def _backend_label(backend: Backend | None) -> str:
    device = getattr(backend, "device", None)
    return _GIVEN_OUTPUTS if backend is None else backend.name + (f" ({device})" if device else "")
