"""What all types of chart read from their axes: labels, scales, the legend and the lines."""

import math
import re
import sys
from collections.abc import Iterable
from typing import Any

from matplotlib import dates
from matplotlib.category import StrCategoryConverter
from matplotlib.colors import to_hex
from matplotlib.container import ErrorbarContainer
from matplotlib.lines import Line2D
from matplotlib.ticker import FixedLocator, ScalarFormatter

Json = dict[str, Any]

_UNIT = re.compile(r"\[([^\[\]]+)\]|\s\(([^()]+)\)")
_MATH = re.compile(r"\$\\mathdefault\{(.*)\}\$")


def labels(x_axis: Any, y_axis: Any) -> Json:
    found: Json = {}
    for name, axis in (("x", x_axis), ("y", y_axis)):
        text = axis.get_label_text()
        units = ["".join(groups) for groups in _UNIT.findall(text)]
        found |= {f"{name}_label": text or None, f"{name}_unit": units[-1] if units else None}
    return found


class Scale:
    """Turns the numbers at which matplotlib draws back into what they stand for."""

    def __init__(self, axis: Any, positions: Iterable[float] = ()) -> None:
        self._axis = axis
        # matplotlib has had the method since 3.10.
        self._converter = axis.get_converter() if hasattr(axis, "get_converter") else axis.converter
        self._ticks = [float(tick) for tick in axis.get_majorticklocs() if math.isfinite(tick)]
        texts = axis.get_major_formatter().format_ticks(self._ticks)
        self._tick_labels = [_MATH.sub(r"\1", str(text)) for text in texts]
        self._names = {tick: text for tick, text in zip(self._ticks, self._tick_labels, strict=True) if text}
        self._has_named_ticks = isinstance(axis.get_major_locator(), FixedLocator) and not isinstance(
            axis.get_major_formatter(), ScalarFormatter
        )
        self.name = self._name(set(positions))

    def value(self, position: float) -> float | str:
        if self.name == "datetime":
            return self._time(position)
        return self._category(position) if self.name == "categorical" else float(position)

    def label_near(self, position: float, reach: float = 0.5) -> str | None:
        """For a bar or a box, which stands beside its tick if it is one of a group."""
        if self.name == "datetime":
            return self._time(position)
        if self.name == "categorical":
            return self._category(position)
        if self._has_named_ticks and self._names:
            tick = min(self._names, key=lambda tick: abs(tick - position))
            return self._names[tick] if abs(tick - position) <= reach else None
        return None

    def description(self, prefix: str) -> Json:
        ticks = list(map(self._time, self._ticks)) if self.name == "datetime" else self._ticks
        return {
            f"{prefix}_ticks": ticks,
            f"{prefix}_tick_labels": self._tick_labels,
            f"{prefix}_scale": self.name,
        }

    def _name(self, positions: set[float]) -> str:
        kinds = (dates.DateConverter, dates.ConciseDateConverter, dates._SwitchableDateConverter)
        if isinstance(self._converter, kinds):
            return "datetime"
        if isinstance(self._converter, StrCategoryConverter):
            self._names = {float(position): name for name, position in self._axis.units._mapping.items()}
            return "categorical"
        # pandas draws an index of text at 0, 1, 2..., and names the ticks.
        are_renamed = any(name.replace("\u2212", "-") != f"{tick:g}" for tick, name in self._names.items())
        if self._has_named_ticks and are_renamed and positions and positions <= set(self._names):
            return "categorical"
        return str(self._axis.get_scale())

    def _category(self, position: float) -> str:
        return self._names.get(position) or self._names.get(round(position)) or f"{position:g}"

    def _time(self, position: float) -> str:
        if type(self._converter).__name__ == "PeriodConverter":  # pandas counts a regular index in periods.
            frequency = getattr(self._axis, "freq", None) or self._axis.axes.freq
            period = sys.modules["pandas"].Period(ordinal=round(position), freq=frequency)
            return str(period.start_time.tz_localize("UTC").isoformat())
        return str(dates.num2date(position, tz="UTC").isoformat())  # type: ignore[no-untyped-call]


class Legend:
    """seaborn, and `legend([...])`, name a series only in the legend, where its colour tells which it is."""

    def __init__(self, axes: Any) -> None:
        self._names: dict[str, dict[str | None, str]] = {}  # By colour, and then by the style of line.
        taken = {own_name(line) for line in axes.lines if len(line.get_xydata())}
        for legend in filter(None, (axes.get_legend(), *axes.figure.legends)):
            for handle, text in zip(legend.legend_handles, legend.get_texts(), strict=False):
                if (colour := _colour_of(handle)) is not None and text.get_text() not in taken:
                    self._names.setdefault(to_hex(colour), {}).setdefault(_style_of(handle), text.get_text())

    def name_for(self, colour: Any, style: str | None = None) -> str | None:
        names = self._names.get(to_hex(colour), {})
        return names.get(style) or next(iter(names.values()), None)

    def name_of(self, artist: Any, colour: Any) -> str | None:
        return own_name(artist) or self.name_for(colour, _style_of(artist))


def own_name(artist: Any) -> str | None:
    """matplotlib's own names begin with an underscore, and pandas calls a series without one None."""
    name = str(artist.get_label() or "")
    return name if name and name != "None" and not name.startswith("_") else None


def data_lines(axes: Any) -> list[Any]:
    """Without error bars, lines across the whole plot, and the empty ones that seaborn makes for a legend."""
    error_bars = [each for each in axes.containers if isinstance(each, ErrorbarContainer)]
    caps = {cap for each in error_bars for cap in each.lines[1]}
    return [
        line
        for line in axes.lines
        if line.get_visible() and line not in caps and len(line.get_xydata()) and is_in_data(line, axes)
    ]


def is_in_data(artist: Any, axes: Any) -> bool:
    return bool(artist.get_transform().contains_branch(axes.transData))


def _style_of(artist: Any) -> str | None:
    return f"{artist.get_linestyle()} {artist.get_marker()}" if isinstance(artist, Line2D) else None


def _colour_of(handle: Any) -> Any:
    if isinstance(handle, Line2D):
        is_marker = handle.get_linestyle() == "None" and handle.get_markerfacecolor() != "none"
        return handle.get_markerfacecolor() if is_marker else handle.get_color()
    colour = handle.get_facecolor() if hasattr(handle, "get_facecolor") else None
    return next(iter(colour), None) if getattr(colour, "ndim", 1) == 2 else colour  # type: ignore[arg-type]
