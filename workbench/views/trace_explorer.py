"""A trace as a widget: a click on a layer opens its channel heatmaps."""

import html
from typing import Any

import ipywidgets as widgets
from ipyevents import Event

from workbench.models.trace import Row, Trace
from workbench.reports.report import preformatted
from workbench.views.report_view import LABELLED, PICTURE, Controls
from workbench.views.trace import ERRORS, TracePanels, layer_figure

_HINT = "Point at a layer to read it. Click to open its channels."


class TraceExplorer(Controls):
    """It opens on the first fault or overflow, or else on the largest own error."""

    def __init__(self, trace: Trace) -> None:
        super().__init__()
        self.trace = trace
        labels = [(f"{row.name} ({row.layer})", row.name) for row in trace]
        worst = max(trace, key=lambda row: row.own_error).name
        self.layer = widgets.Dropdown(
            description="layer",
            options=labels,
            value=trace.first_fault or trace.first_overflow or worst,
            **LABELLED,
        )
        self.metric = widgets.Dropdown(description="heatmap of", options=ERRORS, **LABELLED)
        self.image, self.detail = (widgets.Image(format="png", layout=PICTURE) for _ in range(2))
        self.readout, self.text = widgets.HTML(_HINT), widgets.HTML()
        self.children = [
            widgets.HBox([self.layer, self.metric]),
            self.message,
            self.image,
            self.readout,
            self.detail,
            self.text,
        ]
        self._pointer = Event(source=self.image, watched_events=["mousemove", "click"], wait=50)
        self._pointer.on_dom_event(self.pointed)
        self.on_change(self._open, self.layer)
        self.on_change(self._draw, self.metric)
        self._draw()

    @property
    def row(self) -> Row:
        """The one on show."""
        return self.trace[self.layer.value]

    def __repr__(self) -> str:
        return f"<Explorer: {self.trace.headline}>"

    def pointed(self, event: dict[str, Any]) -> None:
        index = self.panels.layer_at(event["dataX"], event["dataY"])
        self.readout.value = (
            _HINT if index is None else html.escape(self.trace.rows[index].headline)
        )
        if index is not None and event["type"] == "click":
            self.layer.index = index

    def _draw(self) -> None:
        self.panels = TracePanels(self.trace, self.metric.value)
        self._open()

    def _open(self) -> None:
        row = self.row
        self.detail.value = layer_figure(row).png()
        self.image.value = self.panels.mark(self.layer.index).png()
        self.panels.figure.set_layout_engine("none")  # laid out once, which is most of a drawing
        text = "\n".join(map(str, filter(None, (row, self.trace.reports.get(row.name)))))
        self.text.value = f'<div style="line-height: 1.35">{preformatted(text)}</div>'
