"""One report as a widget: its picture, the metric and plane selectors, and the pointer's readout."""

from collections.abc import Iterator
from typing import Any

import ipywidgets as widgets

from workbench.reports.overview import as_volume
from workbench.reports.report import Report
from workbench.views.controls import PICTURE, STALE, Controls, labelled, on_pointer, paragraph, row
from workbench.views.figures import METRICS
from workbench.views.panels import Panels, chosen_overview, plane_of

_HINT = paragraph("Point at a map to read an element. Click the left one to open that plane.")


class ReportView(Controls):
    def __init__(self) -> None:
        super().__init__()
        self.panels, self.report = Panels(), Report(verdict="skip")
        self.metric = labelled(widgets.Dropdown, "metric", 160, options=list(METRICS))
        self.output, self.channel, self.depth = (
            labelled(widgets.IntSlider, name, 260, continuous_update=False)
            for name in ("output", "channel", "depth")
        )
        self.image = widgets.Image(format="png", layout=PICTURE)
        self.readout, self.text = widgets.HTML(_HINT), widgets.HTML()
        self.selectors = row(self.metric, self.channel, self.depth, self.output)
        self.children = [self.selectors, self.image, self.message, self.readout, self.text]
        self._is_drawn = False
        self._pointer = on_pointer(self.image, self.pointed)
        self.on_change(self.metric, self.channel, self.depth)
        self.on_change(self.output, first=lambda: self._open(self.output.value))

    def hide(self) -> None:
        """It keeps its room, so that the page does not jump."""
        self.layout.visibility, self.text.value = "hidden", ""
        self.withdraw()

    def load(self, report: Report) -> None:
        """Draw its worst plane, for `reveal` to show."""
        self.report = report
        with self.updating():
            self._open(None)
        self._draw()

    def reveal(self) -> None:
        self.text.value = f'<div style="line-height: 1.35">{self.report._repr_html_()}</div>'
        self.layout.visibility = None

    def withdraw(self) -> None:
        self._is_drawn, self.readout.value = False, _HINT
        self.image.add_class(STALE)

    def steps(self) -> Iterator[str]:
        self._draw()
        yield from ()

    def pointed(self, event: dict[str, Any]) -> None:
        is_over = self._is_drawn and event["type"] != "mouseleave"
        element = self.panels.element_at(event["dataX"], event["dataY"]) if is_over else None
        self.readout.value = _HINT if element is None else paragraph(self.panels.describe(element))
        if element is not None and event["type"] == "click" and self.report.shown.tensors:
            _, depths, h, w = as_volume(self.report.shown.overviews[self.output.value].shape)
            with self.updating():
                self.channel.value, self.depth.value = divmod(
                    int(element["index"]) // (h * w), depths
                )
            self.refresh()
        elif event["type"] == "click" and self.message.value:
            self.refresh()

    def _open(self, output: int | None) -> None:
        report = self.report.shown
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

    def _draw(self) -> None:
        report, metric, overview = self.report.shown, self.metric.value, None
        if report.overviews:
            plane = (self.channel.value, self.depth.value) if report.tensors else (None, None)
            overview = chosen_overview(report, self.output.value, metric, *plane)
        self.image.value = self.panels.draw(report, overview, metric).png()
        self.image.remove_class(STALE)
        self._is_drawn, self.message.value = True, ""
