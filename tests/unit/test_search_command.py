import json
from datetime import UTC, datetime

import pytest
from typer.testing import CliRunner

from sandfleet.cli.main import app
from sandfleet.cli.search import output as search_output
from sandfleet.cli.search import query as search_query

STEERING = "\x1b[2J\x9b\u202e\n"


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("search pods --since yesterday", "'yesterday' is neither a duration"),
        ("search pods --before 2026-13-01", "'2026-13-01' is neither a duration"),
        ("search pods --sort-by size", "'size' is not one of"),
        ("search pods --owned-by web", "must be KIND/NAME"),
        ("search pods --seniority 1", "goes with --owned-by"),
        ("search pods --contains a)", "may hold only"),
        ("search pods --cluster a,", "has an empty value"),
        ("search pods/", "has an empty value"),
        ("search pods --limit 0", "--limit"),
        ("tail --resource pods", "goes with --objects"),
        ("tail --objects --resource pods.>", "must be a plural"),
    ],
)
def test_bad_usage_is_named(arguments, cause):
    result = CliRunner().invoke(app, arguments.split())
    assert (result.exit_code, cause in result.output) == (2, True), result.output


def test_a_time_is_a_date_or_a_duration_ago():
    assert search_query.timestamp("2026-01-31T12:00+02:00") == "2026-01-31T10:00:00Z"
    ago = datetime.now(UTC) - datetime.fromisoformat(search_query.timestamp("2d"))
    assert ago.days == 2


def test_age_sorts_against_the_time_of_creation():
    assert search_query.order(["age", "-name"]) == "created_at desc,name desc"
    assert search_query.order(["-age"]) == search_query.order(["created"]) == "created_at"


async def pages(*contents):
    for content in contents:
        yield content


async def test_pages_make_one_table_that_cannot_steer_the_terminal(capsys):
    columns = [{"name": "Cluster"}, {"name": "Wide", "priority": 1}, {"name": "Note"}]

    def table(*cells):
        row = {"cells": cells, "object": {"metadata": {"namespace": "team"}}}
        return {"columnDefinitions": columns, "rows": [row]}

    tables = pages(table("hub", 1, False), table("far-away-east", 2, STEERING))
    await search_output.print_rows(tables, wide=False, add_namespace=True)
    assert capsys.readouterr().out.splitlines() == [
        "CLUSTER        NAMESPACE  NOTE",
        "hub            team       false",
        r"far-away-east  team       \x1b[2J\x9b\u202e\n",
    ]


@pytest.mark.parametrize("count", [0, 1, 3])
async def test_pages_make_one_json_list_that_cannot_steer_the_terminal(capsys, count):
    page = {"apiVersion": "v1", "kind": "PodList", "items": [{"note": STEERING}]}
    await search_output.print_list(pages(*[page] * count))
    printed = capsys.readouterr().out
    assert printed.isascii()
    assert json.loads(printed)["items"] == [{"apiVersion": "v1", "kind": "Pod", "note": STEERING}] * count
