"""What the explorers share. What they show belongs to their controls, or is not shown."""

import html
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import ipywidgets as widgets
from ipyevents import Event

from workbench.errors import WorkbenchError, is_out_of_memory, out_of_memory
from workbench.views.jobs import Job, submit

PICTURE = {"width": "100%", "max_width": "1000px", "height": "auto", "margin": "0"}
STALE = "workbench-stale"  # the class of a picture that is about to be replaced
# Both colours are given, so that it reads on a light theme and on a dark one.
_ALERT = "color: #7a0012; background: #ffe9ec; padding: .3em .6em; white-space: pre-wrap"


def labelled(kind: Any, name: str, width: int, **traits: Any) -> Any:
    layout = {"width": f"{width}px", "max_width": "calc(100% - 4px)", "flex": "none"}
    return kind(description=name, layout=layout, style={"description_width": "initial"}, **traits)


def row(*children: Any) -> Any:
    """It wraps in a narrow window."""
    return widgets.HBox(children, layout={"flex_flow": "row wrap"})


def paragraph(text: str, attributes: str = "", style: str = "") -> str:
    style = f"line-height: 1.4; overflow-wrap: anywhere; {style}"
    return f'<div {attributes} style="{style}">{html.escape(text)}</div>'


def on_pointer(image: Any, handler: Callable[[dict[str, Any]], None]) -> Any:
    pointer = Event(source=image, watched_events=["mousemove", "mouseleave", "click"], wait=50)
    pointer.on_dom_event(handler)
    return pointer


class Controls(widgets.VBox):
    """A change of a control calls `withdraw` at once, and then goes through `steps`."""

    def __init__(self) -> None:
        super().__init__()
        self.message = widgets.HTML()
        self._setters: list[int] = []  # the threads that are setting the controls themselves
        self._latest: object = None

    def withdraw(self) -> None:
        """Take away whatever may not belong to the controls any more. It runs on any thread."""
        raise NotImplementedError

    def steps(self) -> Iterator[str]:
        """Each yields what it does next. None runs once the controls have changed again."""
        raise NotImplementedError

    @contextmanager
    def updating(self) -> Iterator[None]:
        """Inside, setting a control starts nothing."""
        self._setters.append(threading.get_ident())
        try:
            yield
        finally:
            self._setters.remove(threading.get_ident())

    def on_change(self, *controls: Any, first: Callable[[], None] | None = None) -> None:
        """`first` sets the controls that follow from these."""

        def changed(change: Any) -> None:
            if threading.get_ident() not in self._setters:
                self.refresh(first)

        for control in controls:
            control.observe(changed, "value")

    def refresh(self, first: Callable[[], None] | None = None) -> None:
        submit(self._job(first))

    def _job(self, first: Callable[[], None] | None) -> Job:
        mine = self._latest = object()

        def say(text: str, role: str = "status") -> None:
            if self._latest is mine:
                words = paragraph(text, f'role="{role}"', _ALERT if role == "alert" else "")
                self.message.value = text and f"<style>.{STALE} {{opacity: .3}}</style>{words}"

        try:
            self.withdraw()
            say("Waiting for the notebook's kernel…")
            yield
            say("Working…")
            if first:
                with self.updating():
                    first()
            if self._latest is not mine:
                return
            self.withdraw()  # the last job may have ended just as this one began
            for doing in self.steps():
                say(doing)
                yield
                if self._latest is not mine:
                    return
            say("")
        except WorkbenchError as error:
            say(str(error), "alert")
        except KeyboardInterrupt:
            say("Interrupted. Change a control, or click, to go on.", "alert")
            raise
        except Exception as error:
            named = out_of_memory(error) if is_out_of_memory(error) else repr(error)
            say(str(named), "alert")
            raise
