"""The charts that are read from real figures of matplotlib, pandas and seaborn, as the SDK parses them."""

import datetime
import json
import math

import pandas as pd
import pytest
import seaborn as sns
from e2b_code_interpreter.charts import _deserialize_chart
from matplotlib.figure import Figure
from matplotlib.patches import Circle

from sandfleet.agent.interpreter.kernels.charts.figures import MAX_POINTS, chart_of

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::PendingDeprecationWarning")

SCORES = [95, 89, 76, 91, 84, 87]
BOX = {"min": 84, "first_quartile": 84.75, "median": 88, "third_quartile": 90.5, "max": 95, "outliers": [76]}
SALES = pd.DataFrame(
    {"day": ["Mon", "Tue"] * 2, "shop": ["a", "a", "b", "b"], "n": [1, 2, 3, 5], "x": [1, 2] * 2}
)


@pytest.fixture
def axes():
    return Figure().subplots()


def read(axes):
    chart = json.loads(json.dumps(chart_of(axes.figure), allow_nan=False))
    assert _deserialize_chart(chart).type == chart["type"]
    return chart


def series(axes, kind):
    chart = read(axes)
    assert chart["type"] == kind
    return {element["label"]: element["points"] for element in chart["elements"]}


def bars(axes):
    return [(bar["label"], bar["group"], bar["value"]) for bar in read(axes)["elements"]]


def test_a_line_chart_has_its_labels_units_and_scales(axes):
    axes.plot([datetime.date(2023, 9, 1), datetime.date(2023, 9, 2)], [1, 100], label="load")
    axes.axhline(5)
    axes.set(title="Load", xlabel="Time (s)", ylabel="f(x) [Hz]", yscale="log")
    chart = read(axes)
    assert (chart["title"], chart["x_label"], chart["x_unit"], chart["y_unit"]) == (
        "Load",
        "Time (s)",
        "s",
        "Hz",
    )
    assert (chart["x_scale"], chart["y_scale"]) == ("datetime", "log")
    assert "2023-09-01T00:00:00+00:00" in chart["x_ticks"]
    assert dict(zip(chart["y_ticks"], chart["y_tick_labels"], strict=True))[10.0] == "10^{1}"
    assert series(axes, "line") == {
        "load": [["2023-09-01T00:00:00+00:00", 1], ["2023-09-02T00:00:00+00:00", 100]]
    }


def test_points_that_are_not_finite_are_left_out(axes):
    axes.plot([1, math.nan, math.inf, 4], ["a", "b", "c", "d"])
    assert series(axes, "line") == {"Line 0": [[1, "a"], [4, "d"]]}
    axes.clear()
    axes.scatter([1, 2, 3], [math.nan, -math.inf, 5], label="dots")
    assert series(axes, "scatter") == {"dots": [[3, 5]]}
    axes.clear()
    axes.bar(["a", "b"], [math.nan, 2])
    assert bars(axes) == [("b", "Group 0", 2)]


@pytest.mark.parametrize(
    ("index", "first"),
    [
        (pd.date_range("2024-03-01", periods=3), "2024-03-01T00:00:00+00:00"),
        (pd.date_range("2024-03-01", periods=3, freq="MS"), "2024-03-01T00:00:00+00:00"),
        (pd.bdate_range("2024-03-01", periods=3), "2024-03-01T00:00:00+00:00"),
        (
            pd.to_datetime(["2024-03-01 10:30", "2024-03-02 00:00", "2024-04-09 00:00"]),
            "2024-03-01T10:30:00+00:00",
        ),
        (["Jan", "Feb", "Mar"], "Jan"),
    ],
)
def test_pandas_lines_keep_their_index(axes, index, first):
    pd.DataFrame({"sales": [4, 5, 6]}, index=index).plot(ax=axes)
    assert series(axes, "line")["sales"][0] == [first, 4]


def test_seaborn_series_are_named_by_their_hue(axes):
    sns.lineplot(pd.concat([SALES] * 2), x="day", y="n", hue="shop", errorbar="sd", ax=axes)
    assert series(axes, "line") == {"a": [["Mon", 1], ["Tue", 2]], "b": [["Mon", 3], ["Tue", 5]]}
    axes = Figure().subplots()
    sns.scatterplot(SALES, x="x", y="n", hue="shop", ax=axes)
    assert series(axes, "scatter") == {"a": [[1, 1], [2, 2]], "b": [[1, 3], [2, 5]]}


def test_a_trend_error_bars_and_a_colour_bar_are_passed_over(axes):
    sns.regplot(SALES, x="x", y="n", n_boot=5, ax=axes)
    assert series(axes, "scatter") == {"Group 0": [[1, 1], [2, 2], [1, 3], [2, 5]]}
    axes.clear()
    axes.errorbar([1, 2], [3, 4], yerr=1, capsize=2, label="mean")
    assert series(axes, "line") == {"mean": [[1, 3], [2, 4]]}
    axes.clear()
    axes.figure.colorbar(axes.scatter([1, 2], [3, 4], c=[5, 6]))
    assert series(axes, "scatter") == {"Group 0": [[1, 3], [2, 4]]}


@pytest.mark.parametrize(
    "draw",
    [
        lambda axes: SALES.pivot(index="day", columns="shop", values="n").plot.bar(ax=axes),
        lambda axes: SALES.pivot(index="day", columns="shop", values="n").plot.barh(stacked=True, ax=axes),
        lambda axes: sns.barplot(pd.concat([SALES] * 2), x="day", y="n", hue="shop", errorbar="sd", ax=axes),
    ],
)
def test_bars_have_their_category_group_and_own_value(axes, draw):
    draw(axes)
    assert bars(axes) == [("Mon", "a", 1), ("Tue", "a", 2), ("Mon", "b", 3), ("Tue", "b", 5)]
    assert read(axes)["x_label"] == "day"


def test_bars_on_an_axis_of_numbers_are_named_by_their_place_or_range(axes):
    axes.bar([2020, 2021], [7, 8], label="sold")
    assert bars(axes) == [("2020", "sold", 7), ("2021", "sold", 8)]
    axes.clear()
    sns.histplot([0, 1, 1, 4], bins=2, kde=True, ax=axes)
    assert bars(axes) == [("0 to 2", "Group 0", 3), ("2 to 4", "Group 0", 1)]


def test_bars_side_by_side_share_their_label(axes):
    for index in range(4):
        axes.bar([2020 + index / 5 - 0.3, 2021 + index / 5 - 0.3], [1, 2], 0.2)
    assert [label for label, _, _ in bars(axes)] == ["2020", "2021"] * 4
    axes.set_xticks([2019.7, 2020.7], ["A", "B"])
    assert [label for label, _, _ in bars(axes)] == ["A", "B"] * 4


def test_a_histogram_is_named_neither_by_its_ticks_nor_by_a_line_of_its_colour(axes):
    axes.hist([0, 1, 1, 4], bins=2)
    axes.axvline(1.5, label="mean")
    axes.set_xticks(range(5))
    axes.legend()
    assert bars(axes) == [("0 to 2", "Group 0", 3), ("2 to 4", "Group 0", 1)]


def test_lines_of_one_colour_keep_their_names_and_years_as_text_stay_years(axes):
    axes.plot([1], "k-", [2], "k--")
    axes.legend(["solid", "dashed"])
    assert series(axes, "line") == {"solid": [[0, 1]], "dashed": [[0, 2]]}
    axes = Figure().subplots()
    pd.Series([4, 5, 6], ["2021", "2022", "2023"]).plot(ax=axes)
    assert series(axes, "line") == {"Line 0": [["2021", 4], ["2022", 5], ["2023", 6]]}


@pytest.mark.parametrize(("shown", "outliers"), [(True, [400]), (False, [])])
def test_neither_a_mean_nor_points_over_a_box_are_its_outliers(axes, shown, outliers):
    axes.boxplot([1, 2, 3, 4, 5, 400], showfliers=shown, showmeans=not shown)
    axes.plot([0.9, 1.1], [100, 200], "o")
    assert read(axes)["elements"][0]["outliers"] == outliers


def test_a_pie_has_angles_in_degrees(axes):
    axes.pie([90, 10], labels=["No", "Yes"], autopct="%d", startangle=90, shadow=True)
    expected = [{"label": "No", "angle": 324, "radius": 1}, {"label": "Yes", "angle": 36, "radius": 1}]
    assert read(axes) == {"type": "pie", "title": None, "elements": expected}
    axes.clear()
    axes.pie([90, 10])
    axes.legend(axes.patches, ["No", "Yes"])
    assert read(axes)["elements"] == expected


@pytest.mark.parametrize(
    "draw",
    [
        lambda axes: axes.boxplot([SCORES, [1, 1]], tick_labels=["A", "B"], patch_artist=True),
        lambda axes: axes.boxplot([SCORES, []], tick_labels=["A", "B"], notch=True, showmeans=True),
        lambda axes: axes.boxplot([SCORES], tick_labels=["A"], orientation="horizontal", showcaps=False),
        lambda axes: pd.DataFrame({"A": SCORES, "B": range(6)}).plot.box(ax=axes),
        lambda axes: sns.boxplot(x=["A"] * 6 + ["B"] * 6, y=SCORES * 2, ax=axes),
    ],
)
def test_a_box_has_its_quartiles_and_outliers(axes, draw):
    draw(axes)
    chart = read(axes)
    assert (chart["type"], chart["elements"][0]) == ("box_and_whisker", {"label": "A", **BOX})


def test_boxes_in_a_group_are_told_apart(axes):
    sns.boxplot(SALES, x="day", y="n", hue="shop", ax=axes)
    medians = {box["label"]: box["median"] for box in read(axes)["elements"]}
    assert medians == {"Mon, a": 1, "Tue, a": 2, "Mon, b": 3, "Tue, b": 5}


def test_several_plots_are_a_superchart():
    figure = Figure()
    line, scatter, unused = figure.subplots(1, 3)
    figure.suptitle("Both")
    line.plot([1, 2])
    line.set_title("Left")
    scatter.scatter([1], [2])
    unused.axis("off")
    chart = read(line)
    assert (chart["type"], chart["title"]) == ("superchart", "Both")
    assert [(each["type"], each["title"]) for each in chart["elements"]] == [
        ("line", "Left"),
        ("scatter", None),
    ]
    assert chart_of(Figure()) is None


@pytest.mark.parametrize(
    "draw",
    [
        lambda axes: axes.add_artist(Circle((0, 0), 1)),
        lambda axes: sns.heatmap([[1, 2], [3, 4]], ax=axes),
        lambda axes: sns.violinplot(y=SCORES, ax=axes),
        lambda axes: (axes.bar([1], [1]), axes.plot([1, 2], label="target")),
        lambda axes: (axes.scatter([1], [1]), axes.plot([1, 5, 2])),
        lambda axes: SALES[["n", "x"]].plot.area(ax=axes),
        lambda axes: axes.plot(range(MAX_POINTS + 1)),
    ],
)
def test_anything_else_is_unknown(axes, draw):
    draw(axes)
    axes.set_title("Other")
    assert read(axes) == {"type": "unknown", "title": "Other", "elements": []}
