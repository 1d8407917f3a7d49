"""A small line chart as SVG, which needs no script and so survives mail, print and a strict content policy."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple
from xml.etree.ElementTree import Element, SubElement, tostring

COLOURS = ("#1f6fb2", "#c4570a", "#2a8a57", "#8e4bb0", "#b0326b", "#6b6b1d")
_GREY, _GRID, _RED = "#555", "#e4e4e4", "#b3261e"
_WIDTH, _LEFT, _RIGHT, _TOP, _BOTTOM = 720, 70, 696, 22, 262
_LEGEND_COLUMNS, _LEGEND_CHARACTERS = 2, 42


class Dot(NamedTuple):
    x: float
    y: float
    label: str = ""
    ringed: bool = False


class Series(NamedTuple):
    name: str
    colour: str
    points: Sequence[Dot]
    line: bool = True
    dots: bool = True


@dataclass(frozen=True)
class _Axis:
    """From one round value to another, and always through 0."""

    ticks: list[float]
    start: float
    end: float

    @classmethod
    def over(cls, values: Sequence[float], start: float, end: float, least_gap: float) -> "_Axis":
        low, high = min([0, *values]), max([0, *values])
        rough = max((high - low) / 6, least_gap)
        power = 10 ** math.floor(math.log10(rough))
        gap = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough)
        first = math.floor(low / gap + 1e-9)
        last = max(math.ceil(high / gap - 1e-9), first + 1)
        return cls([index * gap for index in range(first, last + 1)], start, end)

    def at(self, value: float) -> float:
        part = (value - self.ticks[0]) / (self.ticks[-1] - self.ticks[0])
        return round(self.start + part * (self.end - self.start), 1)


def chart(
    series: Sequence[Series], x_title: str, y_title: str, *, x_is_steps: bool = False, budget: float | None = None
) -> str:
    """Values are shown as percentages, unless they are steps. `budget` is a vertical line."""
    points = [point for one in series for point in one.points]
    across = _Axis.over([budget or 0, *(point.x for point in points)], _LEFT, _RIGHT, 1 if x_is_steps else 1e-5)
    up = _Axis.over([point.y for point in points], _BOTTOM, _TOP, 1e-5)
    height = _BOTTOM + 54 + 20 * math.ceil(len(series) / _LEGEND_COLUMNS)
    svg = Element("svg", xmlns="http://www.w3.org/2000/svg", viewBox=f"0 0 {_WIDTH} {height}", role="img")
    svg.attrib |= {"font-family": "system-ui, sans-serif", "font-size": "12", "aria-label": f"{y_title}, by {x_title}"}
    _add(svg, "rect", width=_WIDTH, height=height, fill="#fff")
    _draw_axes(svg, across, up, x_is_steps)
    _text(svg, (_LEFT + _RIGHT) / 2, _BOTTOM + 36, x_title)
    _text(svg, -(_TOP + _BOTTOM) / 2, 14, y_title).set("transform", "rotate(-90)")
    if budget is not None:
        x = across.at(budget)
        _add(svg, "line", x1=x, x2=x, y1=_TOP - 4, y2=_BOTTOM, stroke=_RED, stroke_width=1.5, stroke_dasharray="5 4")
        _text(svg, x, _TOP - 9, "budget", colour=_RED)
    for index, one in enumerate(series):
        _draw_series(svg, one, across, up)
        _draw_legend(svg, one, index)
    return tostring(svg, encoding="unicode")


def _draw_axes(svg: Element, across: _Axis, up: _Axis, x_is_steps: bool) -> None:
    for tick in across.ticks:
        x = across.at(tick)
        _add(svg, "line", x1=x, x2=x, y1=_TOP, y2=_BOTTOM, stroke=_GRID if tick else _GREY)
        _text(svg, x, _BOTTOM + 17, f"{tick:,.0f}" if x_is_steps else f"{100 * tick:g}%")
    for tick in up.ticks:
        y = up.at(tick)
        _add(svg, "line", x1=_LEFT, x2=_RIGHT, y1=y, y2=y, stroke=_GRID if tick else _GREY)
        _text(svg, _LEFT - 8, y + 4, f"{100 * tick:g}%", anchor="end")


def _draw_series(svg: Element, series: Series, across: _Axis, up: _Axis) -> None:
    places = [(across.at(point.x), up.at(point.y)) for point in series.points]
    if series.line:
        path = " ".join(f"{x},{y}" for x, y in places)
        _add(svg, "polyline", points=path, fill="none", stroke=series.colour, stroke_width=1.8)
    for point, (x, y) in zip(series.points, places, strict=True):
        if series.dots:
            _add(svg, "circle", cx=x, cy=y, r=3.2, fill=series.colour)
        if point.ringed:
            _add(svg, "circle", cx=x, cy=y, r=8, fill="none", stroke=series.colour, stroke_width=2)
        if point.label:
            side = -1 if x > _RIGHT - 150 else 1
            label = _text(
                svg,
                x + 10 * side,
                y + (-9 if series.line else 4),
                point.label,
                "start" if side > 0 else "end",
                series.colour,
            )
            label.attrib |= {"stroke": "#fff", "stroke-width": "3", "paint-order": "stroke"}


def _draw_legend(svg: Element, series: Series, index: int) -> None:
    row, column = divmod(index, _LEGEND_COLUMNS)
    x, y = _LEFT + column * (_RIGHT - _LEFT) / _LEGEND_COLUMNS, _BOTTOM + 58 + 20 * row
    if series.line:
        _add(svg, "line", x1=x, x2=x + 20, y1=y, y2=y, stroke=series.colour, stroke_width=1.8)
    if series.dots:
        _add(svg, "circle", cx=x + 10, cy=y, r=3.2, fill=series.colour)
    name = series.name if len(series.name) <= _LEGEND_CHARACTERS else f"{series.name[:26]}…{series.name[-14:]}"
    _text(svg, x + 28, y + 4, name, anchor="start")


def _text(svg: Element, x: float, y: float, text: str, anchor: str = "middle", colour: str = _GREY) -> Element:
    element = _add(svg, "text", x=x, y=y, text_anchor=anchor, fill=colour)
    element.text = text
    return element


def _add(svg: Element, tag: str, **attributes: float | str) -> Element:
    return SubElement(svg, tag, {name.replace("_", "-"): str(value) for name, value in attributes.items()})
