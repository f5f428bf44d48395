"""Box plots. Of each box, matplotlib draws two whiskers, their caps, the median, and then the outliers."""

import math
from typing import Any

import numpy as np
from matplotlib.patches import PathPatch

from .axes import Json, Legend, Scale, is_in_data, labels

Points = list[list[float]]  # Each is a place on the axis of categories, and a value.


def box_chart(axes: Any) -> Json | None:
    lines = [line for line in axes.lines if is_in_data(line, axes)]
    # A mean's marker would be taken for an outlier. It differs by lying above the whiskers.
    level = min((line.get_zorder() for line in lines if len(line.get_xydata()) == 2), default=0)
    lines = [line for line in lines if line.get_linestyle() != "None" or line.get_zorder() <= level]
    patches = [patch for patch in axes.patches if isinstance(patch, PathPatch)]
    if not (count := len(patches) or sum(_is_outline(line.get_xydata()) for line in lines)):
        return None
    for across, along, order in ((axes.xaxis, axes.yaxis, [0, 1]), (axes.yaxis, axes.xaxis, [1, 0])):
        drawn = [(line.get_xydata()[:, order].tolist(), line.get_linestyle() == "None") for line in lines]
        if len(boxes := _boxes(drawn)) == count:
            scale, legend = Scale(across), Legend(axes)
            hues = [legend.name_for(patch.get_facecolor()) for patch in patches] or [None] * count
            elements = [
                {"label": _label(scale.label_near(place) or f"{place:g}", hue), **box}
                for (place, box), hue in zip(
                    boxes, hues if len(set(hues)) > 1 else [None] * count, strict=True
                )
                if math.isfinite(box["median"])
            ]
            return {"type": "box_and_whisker", **labels(across, along), "elements": elements}
    return None


def _label(category: str, hue: str | None) -> str:
    return category if hue in (None, category) else f"{category}, {hue}"


def _is_outline(points: Any) -> bool:
    """With notches, it has 11 corners."""
    return len(points) in (5, 11) and np.array_equal(points[0], points[-1], equal_nan=True)


def _boxes(drawn: list[tuple[Points, bool]]) -> list[tuple[float, Json]]:
    """From the points of each line, and whether it has only markers."""
    strokes = [points if len(points) == 2 and not are_markers else None for points, are_markers in drawn]
    starts = [index for index in range(len(drawn) - 1) if _are_whiskers(strokes[index], strokes[index + 1])]
    boxes = []
    for start, end in zip(starts, [*starts[1:], len(drawn)], strict=False):
        ((place, first_quartile), (_, least)), ((_, third_quartile), (_, most)) = (
            points for points, _ in drawn[start : start + 2]
        )
        crossbars = [stroke[0][1] for stroke in strokes[start + 2 : end] if stroke]
        markers = [points for points, are_markers in drawn[start + 2 : end] if are_markers]
        fliers = [value for at, value in markers[0] if at == place] if markers else []
        if crossbars:
            box = {
                "min": least,
                "first_quartile": first_quartile,
                "median": crossbars[2 if len(crossbars) > 2 else 0],
                "third_quartile": third_quartile,
                "max": most,
                "outliers": [
                    value for value in fliers if math.isfinite(value) and not least <= value <= most
                ],
            }
            boxes.append((place, box))
    return boxes


def _are_whiskers(lower: Points | None, upper: Points | None) -> bool:
    return bool(lower and upper and len({place for place, _ in lower + upper}) == 1)
