"""Decides which type of chart a figure is."""

import warnings
from contextlib import suppress
from typing import Any

from matplotlib.patches import Wedge

from .axes import Json, Legend
from .bars import bar_chart
from .boxes import box_chart
from .points import line_chart, scatter_chart

MAX_POINTS = 100_000


def chart_of(figure: Any) -> Json | None:
    """None for a blank figure. Over the limit, or where its parts cannot be read, a chart is `unknown`."""
    plots = [axes for axes in figure.axes if _is_plot(axes)]
    title = figure.get_suptitle() or None
    if not plots:
        return None
    if sum(map(_points_in, plots)) > MAX_POINTS:
        return {"type": "unknown", "title": title or _title_of(plots[0]), "elements": []}
    if len(plots) == 1:
        return {"title": _title_of(plots[0]) or title} | _chart(plots[0])
    elements = [{"title": _title_of(axes)} | _chart(axes) for axes in plots]
    return {"type": "superchart", "title": title, "elements": elements}


def _is_plot(axes: Any) -> bool:
    is_colour_bar = hasattr(axes, "_colorbar")
    return axes.get_visible() and (axes.axison or axes.has_data()) and not is_colour_bar


def _points_in(axes: Any) -> int:
    lines = sum(len(line.get_xydata()) for line in axes.lines)
    return lines + sum(len(collection.get_offsets()) for collection in axes.collections) + len(axes.patches)


def _title_of(axes: Any) -> str | None:
    return next(filter(None, map(axes.get_title, ("center", "left", "right"))), None)


def _chart(axes: Any) -> Json:
    if axes.name == "rectilinear" and not axes.images:
        # Any library may have drawn this, and what we cannot read is no error of the cell's.
        with warnings.catch_warnings(), suppress(Exception):
            warnings.simplefilter("ignore")
            for read in (_pie_chart, bar_chart, box_chart, scatter_chart, line_chart):
                if chart := read(axes):
                    return chart
    return {"type": "unknown", "elements": []}


def _pie_chart(axes: Any) -> Json | None:
    legend = Legend(axes)
    elements = [
        {
            "label": legend.name_of(wedge, wedge.get_facecolor()) or "",
            "angle": round(abs(float(wedge.theta2 - wedge.theta1)), 4),  # It was worked out in 32 bits.
            "radius": float(wedge.r),
        }
        for wedge in axes.patches
        if isinstance(wedge, Wedge)
    ]
    return {"type": "pie", "elements": elements} if elements else None
