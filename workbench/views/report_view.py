"""One report as a widget: its picture, the metric and plane selectors, and the pointer's readout."""

import html
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import ipywidgets as widgets
from ipyevents import Event

from workbench.errors import WorkbenchError
from workbench.reports.overview import as_volume
from workbench.reports.report import Report
from workbench.views.figures import METRICS
from workbench.views.panels import Panels, chosen_overview, plane_of

_HINT = "Point at a map to read an element. Click the left one to open that plane."
PICTURE = {"width": "100%", "max_width": "1000px", "height": "auto", "margin": "0"}
LABELLED = {"style": {"description_width": "initial"}}


class Controls(widgets.VBox):
    """A box whose handlers can set its own controls, and show a mistake in place."""

    def __init__(self) -> None:
        super().__init__()
        self.message = widgets.HTML()
        self._is_busy = False

    @contextmanager
    def updating(self) -> Iterator[None]:
        was_busy, self._is_busy = self._is_busy, True
        try:
            self.message.value = ""
            yield
        except WorkbenchError as error:
            style = "color: #b00020; white-space: pre-wrap; line-height: 1.4"
            self.message.value = (
                f'<div role="alert" style="{style}">{html.escape(str(error))}</div>'
            )
        finally:
            self._is_busy = was_busy

    def on_change(self, handler: Any, *controls: Any) -> None:
        def changed(change: Any) -> None:
            if not self._is_busy:
                with self.updating():
                    handler()

        for control in controls:
            control.observe(changed, "value")


class ReportView(Controls):
    def __init__(self) -> None:
        super().__init__()
        self.panels, self.report = Panels(), Report(verdict="skip")
        self.metric = widgets.Dropdown(
            description="metric", options=list(METRICS), layout={"width": "160px"}, **LABELLED
        )
        self.output, self.channel, self.depth = (
            widgets.IntSlider(description=name, continuous_update=False, **LABELLED)
            for name in ("output", "channel", "depth")
        )
        self.image = widgets.Image(format="png", layout=PICTURE)
        self.readout = widgets.Label(_HINT)
        self.text = widgets.HTML()
        self.selectors = widgets.HBox([self.metric, self.channel, self.depth, self.output])
        self.children = [self.selectors, self.message, self.image, self.readout, self.text]
        self._pointer = Event(source=self.image, watched_events=["mousemove", "click"], wait=50)
        self._pointer.on_dom_event(self.pointed)
        self.on_change(self._draw, self.metric, self.channel, self.depth)
        self.on_change(lambda: self.show(self.report, self.output.value), self.output)

    def show(self, report: Report, output: int | None = None) -> None:
        """Opens on the worst plane."""
        with self.updating():
            self.report = report
            self.text.value = f'<div style="line-height: 1.35">{report._repr_html_()}</div>'
            report = report.shown
            overviews = report.overviews
            if overviews:
                overview = chosen_overview(report, output, "budget", None, None)
                lengths = (len(overviews), *as_volume(overview.shape)[:2])
                places = (overviews.index(overview), *plane_of(overview))
                for slider, length, place in zip(
                    (self.output, self.channel, self.depth), lengths, places, strict=True
                ):
                    slider.max, slider.value = length - 1, place
                    slider.disabled = length == 1 or not (report.tensors or slider is self.output)
            for part in (self.selectors, self.image, self.readout):
                part.layout.display = None if overviews else "none"
            self.output.layout.display = None if len(overviews) > 1 else "none"
            self._draw()

    def pointed(self, event: dict[str, Any]) -> None:
        element = self.panels.element_at(event["dataX"], event["dataY"])
        self.readout.value = _HINT if element is None else self.panels.describe(element)
        if element is not None and event["type"] == "click" and self.report.shown.tensors:
            _, depths, h, w = as_volume(self.report.shown.overviews[self.output.value].shape)
            with self.updating():
                self.channel.value, self.depth.value = divmod(
                    int(element["index"]) // (h * w), depths
                )
                self._draw()

    def _draw(self) -> None:
        report, metric, overview = self.report.shown, self.metric.value, None
        if report.overviews:
            plane = (self.channel.value, self.depth.value) if report.tensors else (None, None)
            overview = chosen_overview(report, self.output.value, metric, *plane)
        self.image.value = self.panels.draw(report, overview, metric).png()
