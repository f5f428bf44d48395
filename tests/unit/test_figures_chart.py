import pytest

from tests.bench.chart import CHART, PAGE, Row, draw, rows_of


def test_the_chart_shows_what_the_page_says():
    assert CHART.read_text() == draw(rows_of(PAGE.read_text())), "run: make pictures"


@pytest.mark.parametrize(
    ("figure", "target", "share"),
    [("1.5x", "At most 2x", 0.75), ("2.5x", "At least 5x: missed", 2), ("80%", "At least 60%", 0.75)],
)
def test_a_bar_passes_the_line_when_its_target_is_missed(figure, target, share):
    assert Row("any", figure, target).share == share
