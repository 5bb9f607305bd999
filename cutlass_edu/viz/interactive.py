"""Interactive figures: SVG with hover and a slider, and no server behind them.

A figure is one piece of HTML with no ids, scripts or links, so any number can share a page. Its
behaviour is in event attributes, which run in JupyterLab, Colab and a static site alike.
"""

import html
from collections.abc import Iterable, Mapping
from pathlib import Path

from cutlass_edu.viz.style import FAINT, GREY, INK

CSS = f"""
.ce-figure{{background:#fff;color:{INK};padding:10px;border-radius:6px;box-sizing:border-box;
font:14px/1.4 system-ui,sans-serif}}
.ce-figure svg{{width:100%;height:auto}}
.ce-figure text{{pointer-events:none;dominant-baseline:central}}
.ce-figure label{{display:flex;gap:10px;align-items:center;margin-bottom:6px}}
.ce-figure input{{flex:0 1 260px}}
.ce-figure output{{font-weight:600}}
.ce-figure .ce-note{{min-height:2.8em;margin-top:6px}}
.ce-figure .ce-hovering [data-key]:not(.ce-lit){{fill-opacity:.25}}
.ce-figure .ce-lit{{stroke:{INK};stroke-width:2}}
""".replace("\n", "")

# Light up every shape whose keys the hovered shape shows, and put its note under the picture.
ON_HOVER = (
    "const shape = event.target, note = this.querySelector('.ce-note');"
    "const keys = (shape.dataset.shows ?? shape.dataset.key ?? '').split(' ').filter(Boolean);"
    "this.classList.toggle('ce-hovering', keys.length > 0);"
    "for (const other of this.querySelectorAll('[data-key]')) other.classList.toggle('ce-lit',"
    " other === shape || other.dataset.key.split(' ').some(key => keys.includes(key)));"
    "note.textContent = shape.dataset.note ?? note.dataset.caption;"
)
ON_SLIDE = (
    "this.closest('.ce-figure').querySelectorAll('.ce-frame').forEach((frame, i) => {"
    " frame.hidden = i != this.value;"
    " if (!frame.hidden) this.nextElementSibling.textContent = frame.dataset.label; });"
)


def _element(tag: str, attributes: Mapping[str, object], content: str = "") -> str:
    def text(value: object) -> str:
        return f"{round(value, 1):g}" if isinstance(value, float) else html.escape(str(value))

    listed = "".join(f' {k}="{text(v)}"' for k, v in attributes.items() if v is not None)
    if tag in ("rect", "line", "input"):
        return f"<{tag}{listed}/>"
    return f"<{tag}{listed}>{content}</{tag}>"


class Canvas:
    """One frame of an interactive figure. Units are pixels, from the top left corner.

    Args:
        width: About 760 fills a notebook's column.
        height: The frame's height.
        caption: The line under the frame, while no shape with a note is hovered.
    """

    def __init__(self, width: float, height: float, caption: str = "") -> None:
        self.width, self.height, self.caption = width, height, caption
        self._shapes: list[str] = []
        self._texts: list[str] = []

    def box(
        self,
        x: float,
        y: float,
        width: float,
        height: float,
        fill: str = FAINT,
        *,
        label: object = None,
        size: float = 11,
        keys: Iterable[str] = (),
        shows: Iterable[str] | None = None,
        note: str | None = None,
    ) -> None:
        """Draw a rectangle.

        Args:
            x: Its left edge.
            y: Its top edge.
            width: Its width.
            height: Its height.
            fill: Its colour. Use a `tint` under a label.
            label: Text for its middle.
            size: The label's font size.
            keys: The groups that it belongs to: short words, such as ``"lane3"``.
            shows: The groups that light up while it is hovered. By default, its own.
            note: What to say under the frame while it is hovered.
        """
        geometry = {"x": x, "y": y, "width": width, "height": height, "fill": fill}
        behaviour = {
            "data-key": " ".join(keys) or None,
            "data-shows": None if shows is None else " ".join(shows),
            "data-note": note,
        }
        self._shapes.append(_element("rect", geometry | behaviour))
        if label is not None:
            self.text(x + width / 2, y + height / 2, label, size=size, anchor="middle")

    def line(
        self, x1: float, y1: float, x2: float, y2: float, colour: str = GREY, width: float = 1
    ) -> None:
        """Draw a straight line."""
        ends = {"x1": x1, "y1": y1, "x2": x2, "y2": y2}
        self._shapes.append(_element("line", {**ends, "stroke": colour, "stroke-width": width}))

    def text(
        self,
        x: float,
        y: float,
        text: object,
        *,
        size: float = 13,
        anchor: str = "start",
        colour: str = INK,
        bold: bool = False,
    ) -> None:
        """Write text, centred on ``y``, with its ``"start"``, ``"middle"`` or ``"end"`` at x."""
        attributes = {
            "x": x,
            "y": y,
            "font-size": None if size == 11 else size,
            "text-anchor": None if anchor == "middle" else anchor,
            "fill": None if colour == INK else colour,
            "font-weight": "bold" if bold else None,
        }
        self._texts.append(_element("text", attributes, html.escape(str(text))))

    def _html(self, label: str, alt: str, hidden: bool) -> str:
        shapes = _element("g", {"stroke": "#fff"}, "".join(self._shapes))
        lettering = {"font-size": 11, "text-anchor": "middle", "fill": INK}
        svg = _element(
            "svg",
            {"viewBox": f"0 0 {self.width:g} {self.height:g}", "role": "img", "aria-label": alt},
            shapes + _element("g", lettering, "".join(self._texts)),
        )
        note = {"class": "ce-note", "data-caption": self.caption}
        frame = {
            "class": "ce-frame",
            "data-label": label,
            "hidden": "" if hidden else None,
            "onpointerover": ON_HOVER,
            "onpointerleave": ON_HOVER,
        }
        return _element("div", frame, svg + _element("div", note, html.escape(self.caption)))


class Interactive:
    """A figure that answers to the pointer. A notebook shows one that ends a cell.

    Args:
        frames: One `Canvas`, or several by their labels, which a slider then moves through.
        alt: What it shows, for a reader who cannot see it.
        slider: What the slider changes, such as ``"stages"``.
        start: The index of the frame shown first.
    """

    def __init__(
        self, frames: Canvas | Mapping[str, Canvas], alt: str, *, slider: str = "", start: int = 0
    ) -> None:
        self.frames = {"": frames} if isinstance(frames, Canvas) else dict(frames)
        self.alt, self.slider, self.start = alt, slider, start
        if not alt.strip() or not 0 <= start < len(self.frames):
            raise ValueError(
                f"a figure needs alt text and a frame to start on; got alt={alt!r}, and "
                f"start={start} of {len(self.frames)} frames"
            )

    def save(self, path: str | Path) -> None:
        """Write it as a web page of its own."""
        head = f'<!doctype html><meta charset="utf-8"><title>{html.escape(self.alt)}</title>'
        Path(path).write_text(head + self._repr_html_(), encoding="utf-8")

    def _slider_html(self) -> str:
        if len(self.frames) == 1:
            return ""
        control = {"type": "range", "min": 0, "max": len(self.frames) - 1, "value": self.start}
        control |= {"autocomplete": "off", "oninput": ON_SLIDE}
        # Without this, JupyterLab takes the arrow keys for itself.
        slider = _element("input", {**control, "data-lm-suppress-shortcuts": "true"})
        shown = _element("output", {}, html.escape(list(self.frames)[self.start]))
        return _element("label", {}, html.escape(self.slider) + slider + shown)

    def _repr_html_(self) -> str:
        frames = "".join(
            canvas._html(label, self.alt, hidden=i != self.start)
            for i, (label, canvas) in enumerate(self.frames.items())
        )
        width = max(canvas.width for canvas in self.frames.values())
        outer = {"class": "ce-figure", "style": f"max-width:{width + 20:g}px"}
        return _element("div", outer, f"<style>{CSS}</style>{self._slider_html()}{frames}")

    def __repr__(self) -> str:
        return self.alt
