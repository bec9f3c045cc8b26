"""The one explorer widget: some controls, and the picture that a function draws from their values."""

import base64
import contextlib
import gc
import html
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, ClassVar, Protocol

import ipywidgets as widgets
import pandas as pd

_WIDE = {"description_width": "initial"}


class Progress(Protocol):
    def __call__(self, fraction: float, picture: object = None) -> None:
        """Move the progress bar and, if a picture is given, show it until the next one."""


def slider(label: str, options: Iterable[Any], value: Any = None) -> widgets.SelectionSlider:
    options = list(options)
    return widgets.SelectionSlider(
        description=label,
        options=options,
        value=options[0] if value is None else value,
        style=_WIDE,
        continuous_update=False,
        layout=widgets.Layout(width="380px"),
    )


def choice(label: str, options: Iterable[Any], value: Any = None) -> widgets.Dropdown:
    options = list(options)
    value = options[0] if value is None else value
    layout = widgets.Layout(width="max-content")
    return widgets.Dropdown(description=label, options=options, value=value, style=_WIDE, layout=layout)


def toggle(label: str, value: bool = False) -> widgets.Checkbox:
    layout = widgets.Layout(width="max-content")
    return widgets.Checkbox(description=label, value=value, indent=False, layout=layout)


class Explorer:
    """Shows `draw(**values of the controls)`.

    `draw` returns a part or a list of parts: a Chart, a Diagram, a DataFrame, anything with `_repr_html_`,
    or a string, which is shown as plain text. It runs whenever a control moves, so it should take under
    200 ms. Slower work names a `button`; `draw` then runs on a click and also gets a `progress`.
    """

    # Lets a test move every control of a notebook.
    alive: ClassVar["weakref.WeakSet[Explorer]"] = weakref.WeakSet()

    def __init__(
        self,
        draw: Callable[..., object],
        controls: Mapping[str, widgets.ValueWidget],
        button: str | None = None,
    ) -> None:
        self.draw, self.controls = draw, dict(controls)
        self.parts: list[Any] = []
        self.picture = widgets.HTML()
        self.bar = widgets.FloatProgress(max=1.0, layout=widgets.Layout(width="140px", height="12px"))
        self.button = widgets.Button(description=button, button_style="primary") if button else None
        row = list(self.controls.values())
        if self.button:
            row.append(widgets.HBox([self.button, self.bar], layout=widgets.Layout(align_items="center")))
            self.button.on_click(lambda _: self.refresh())
        for control in self.controls.values():
            control.observe(self._control_moved, "value")
        layout = widgets.Layout(flex_flow="row wrap", grid_gap="0 16px")
        self.widget = widgets.VBox([widgets.HBox(row, layout=layout), self.picture])
        Explorer.alive.add(self)
        self.refresh()

    def refresh(self) -> None:
        values = {name: control.value for name, control in self.controls.items()}
        if self.button:
            self._progress(0.0)
            values["progress"] = self._progress
        try:
            self._progress(1.0, self.draw(**values))
        except Exception as error:
            # JupyterLab sends a callback's exception to a log that students never open.
            self._progress(0.0, f"{type(error).__name__}: {error}")
            raise

    def _control_moved(self, _change: object) -> None:
        if self.button:
            self.bar.value = 0.0  # the picture no longer matches the controls
        else:
            self.parts = []
            with _without_full_collections():
                self.refresh()

    def _progress(self, fraction: float, picture: object = None) -> None:
        self.bar.value = fraction
        if picture is not None:
            self.parts = picture if isinstance(picture, list) else [picture]
            self.picture.value = "".join(f"<div>{_as_html(part)}</div>" for part in self.parts)

    def _repr_mimebundle_(self, **_options: object) -> dict[str, Any]:
        """The live widget, and a still of it for wherever widgets do not run, such as GitHub."""
        view = {"version_major": 2, "version_minor": 0, "model_id": self.widget.model_id}
        bundle: dict[str, Any] = {"application/vnd.jupyter.widget-view+json": view}
        stills = [part for part in self.parts if hasattr(part, "_repr_png_")]
        if stills:
            return {**bundle, "image/png": _base64_png(stills[0])}
        return {**bundle, "text/html": self.picture.value}

    def __repr__(self) -> str:
        return f"Explorer({', '.join(self.controls)})"


@contextlib.contextmanager
def _without_full_collections() -> Iterator[None]:
    """A chart is thousands of objects in cycles. Collections during a redraw would move them to the oldest
    generation, and every few redraws Python would then stop to scan all of torch, for 300 ms or more."""
    enabled = gc.isenabled()
    gc.collect(1)  # the last chart, while it is young
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


def _as_html(part: Any) -> str:
    if isinstance(part, str):
        return f'<pre style="white-space:pre-wrap;line-height:1.35;margin:4px 0">{html.escape(part)}</pre>'
    if hasattr(part, "_repr_svg_"):
        return part._repr_svg_()
    if hasattr(part, "_repr_png_"):
        return f'<img style="max-width:100%" src="data:image/png;base64,{_base64_png(part)}">'
    style = "line-height:1.35;width:fit-content;max-width:100%"  # JupyterLab centres a table in a wide box
    with pd.option_context("display.max_colwidth", None):
        return f'<div class="jp-RenderedHTMLCommon" style="{style}">{part._repr_html_()}</div>'


def _base64_png(part: Any) -> str:
    return base64.b64encode(part._repr_png_()).decode()
