"""Bar charts and histograms. A bar whose value is not finite is left out."""

import math
from itertools import pairwise
from typing import Any

from matplotlib.collections import LineCollection
from matplotlib.container import BarContainer

from .axes import Json, Legend, Scale, data_lines, labels, own_name

Span = tuple[float, float]


def bar_chart(axes: Any) -> Json | None:
    """Lines without a name, such as error bars and a density, are passed over."""
    groups: list[Any] = [each for each in axes.containers if isinstance(each, BarContainer) and len(each)]
    if not groups or any(map(own_name, data_lines(axes))):
        return None
    if not all(isinstance(collection, LineCollection) for collection in axes.collections):
        return None
    is_upright = groups[0].orientation != "horizontal"
    across, along = (axes.xaxis, axes.yaxis) if is_upright else (axes.yaxis, axes.xaxis)
    scale, legend = Scale(across), Legend(axes)
    elements: list[Json] = []
    spans = [[_span(bar, is_upright) for bar in group] for group in groups]
    shared = None if scale.name == "categorical" else _clusters(spans)
    for index, group in enumerate(groups):
        # `hist` names its first bar, and not the group.
        name = own_name(group) or legend.name_of(group[0], group[0].get_facecolor()) or f"Group {index}"
        for label, value in zip(
            _labels(shared or spans[index], scale), map(float, group.datavalues), strict=True
        ):
            if math.isfinite(value):
                elements.append({"label": label, "group": name, "value": value})
    return {"type": "bar", **labels(across, along), "elements": elements}


def _span(bar: Any, is_upright: bool) -> Span:
    start, size = (bar.get_x(), bar.get_width()) if is_upright else (bar.get_y(), bar.get_height())
    return float(start), float(start + size)


def _touch(spans: list[Span]) -> bool:
    return len(spans) > 1 and all(math.isclose(a[1], b[0], abs_tol=1e-9) for a, b in pairwise(spans))


def _clusters(groups: list[list[Span]]) -> list[Span] | None:
    """Where the groups stand side by side, the span that each set of neighbours fills."""
    if len(set(map(len, groups))) > 1 or len(groups[0]) < 2:
        return None
    clusters = [sorted(bars) for bars in zip(*groups, strict=True)]
    return [(bars[0][0], bars[-1][1]) for bars in clusters] if all(map(_touch, clusters)) else None


def _labels(spans: list[Span], scale: Scale) -> list[str]:
    """On an axis of numbers, bars that touch are a histogram's, and each stands for a range."""
    touch = _touch(spans)
    return [
        scale.label_near((start + end) / 2, max(0.5, abs(end - start) / 2))
        or (f"{_number(start)} to {_number(end)}" if touch else _number((start + end) / 2))
        for start, end in spans
    ]


def _number(value: float) -> str:
    return f"{round(value, 12) + 0:.10g}"
