"""Line charts and scatter charts. A point that is not finite is left out, as it is of the picture."""

from typing import Any

import numpy as np
from matplotlib.collections import LineCollection, PathCollection, PolyCollection
from matplotlib.container import ErrorbarContainer

from .axes import Json, Legend, Scale, data_lines, is_in_data, labels, own_name

Series = tuple[str | None, Any]


def line_chart(axes: Any) -> Json | None:
    """Bands and error bars around the lines are passed over."""
    lines, legend = data_lines(axes), Legend(axes)
    if not lines or _has_shapes(axes) or _marker_sets(axes):
        return None
    if axes.collections and any(_is_stroke(_finite(line.get_xydata())) for line in lines):
        return None  # The inside of a violin.
    if len(lines) > 1 and hasattr(axes, "_stacker_pos_prior"):
        return None  # pandas has stacked them, so they are sums and not the series that they are named for.
    names = {each.lines[0]: own_name(each) for each in axes.containers if isinstance(each, ErrorbarContainer)}
    series = [
        (names.get(line) or legend.name_of(line, line.get_color()), line.get_xydata()) for line in lines
    ]
    return _point_chart("line", "Line", axes, series)


def scatter_chart(axes: Any) -> Json | None:
    """Straight lines through the points, such as a trend, are passed over."""
    collections, legend = _marker_sets(axes), Legend(axes)
    if not collections or _has_shapes(axes):
        return None
    if not all(_is_straight(_finite(line.get_xydata())) for line in data_lines(axes)):
        return None
    series = [each for collection in collections for each in _series_of(collection, legend)]
    return _point_chart("scatter", "Group", axes, series)


def _point_chart(kind: str, word: str, axes: Any, series: list[Series]) -> Json:
    named = [
        (name or f"{word} {index}", _finite(points).tolist()) for index, (name, points) in enumerate(series)
    ]
    x_scale = Scale(axes.xaxis, (x for _, points in named for x, _ in points))
    y_scale = Scale(axes.yaxis, (y for _, points in named for _, y in points))
    elements = [
        {"label": name, "points": [[x_scale.value(x), y_scale.value(y)] for x, y in points]}
        for name, points in named
    ]
    scales = x_scale.description("x") | y_scale.description("y")
    return {"type": kind, **labels(axes.xaxis, axes.yaxis), **scales, "elements": elements}


def _series_of(collection: Any, legend: Legend) -> list[Series]:
    """seaborn draws all the values of `hue` as one collection."""
    points, colours = collection.get_offsets(), collection.get_facecolor()
    if own_name(collection) or len(colours) not in (1, len(points)):
        return [(own_name(collection), points)]
    distinct, indexes = np.unique(colours, axis=0, return_inverse=True)
    if not all(map(legend.name_for, distinct)):
        return [(None, points)]
    indexes = np.broadcast_to(indexes.ravel(), len(points))
    return [(legend.name_for(distinct[index]), points[indexes == index]) for index in dict.fromkeys(indexes)]


def _marker_sets(axes: Any) -> list[Any]:
    return [each for each in axes.collections if len(each.get_offsets()) and isinstance(each, PathCollection)]


def _has_shapes(axes: Any) -> bool:
    known = PathCollection | PolyCollection | LineCollection
    return any(is_in_data(patch, axes) for patch in axes.patches) or not all(
        isinstance(collection, known) for collection in axes.collections
    )


def _finite(points: Any) -> Any:
    filled: Any = np.ma.filled(np.ma.asarray(points, dtype=float), np.nan)
    return filled[np.isfinite(filled).all(axis=1)]


def _is_stroke(points: Any) -> bool:
    return len(points) == 2 and bool((points[0] == points[1]).any())


def _is_straight(points: Any) -> bool:
    if len(points) < 3:
        return True
    spread = np.ptp(points, axis=0)
    return bool(np.linalg.matrix_rank((points - points[0]) / np.where(spread, spread, 1), tol=1e-6) <= 1)
