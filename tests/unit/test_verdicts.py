"""The verdict on a run, its row, and what a report says of its own gaps."""

import csv
import io
import random
import re
from pathlib import Path

import pytest

from sandfleet.claimer.reports import verdicts
from sandfleet.claimer.reports.facts import (
    WHOLE,
    Attempt,
    Facts,
    Head,
    Incident,
    Plan,
    Sighting,
    Stop,
    Use,
    loss_of,
)
from sandfleet.claimer.reports.rows import row_of
from sandfleet.claimer.reports.table import Table, in_order
from sandfleet.claimer.reports.verdicts import judge_failure, judge_run
from sandfleet.client.report_csv import as_csv
from sandfleet.messages.errors import Code
from sandfleet.messages.reports import ReportRow, Tally, summarize

DOCS = Path(__file__).parents[2] / "docs" / "reference"
DAY = 86400


def sandbox(reason=None, message=None, **fields):
    where = {"sandbox": "s", "claim": "c", "cluster": "hub", "namespace": "n", "pool": "p", "claimed_at": 1}
    end = {"state": "ended", "ended_at": 1000} if reason else {"state": "running"}
    return Sighting(**where | end | fields, reason=reason, message=message)


def incident(what, at, **fields):
    return Incident(sandbox="s", what=what, at=at, **fields)


def attempt(submitted_at=0, at=1, **fields):
    return Attempt(submitted_at=submitted_at, at=at, **fields)


def said(judgement):
    return f"{judgement.verdict} {judgement.reason}"


def documented(page, heading):
    section = (DOCS / page).read_text().partition(f"## {heading}\n")[2].partition("\n## ")[0]
    return [
        re.findall(r"`(\w+)`", line.split("|")[1]) for line in section.splitlines() if line.startswith("| `")
    ]


ENDINGS = {
    "released": "user released",
    "expired": "user expired",
    "exited": "user exited",
    "out_of_memory": "unknown killed_for_memory",
    "evicted": "platform evicted",
    "node_lost": "platform node_lost",
    "pod_lost": "platform pod_lost",
    "cluster_removed": "platform cluster_removed",
    "deleted": "unknown deleted",
    "failed": "unknown failed",
    "abandoned": "unknown abandoned",
}


def test_every_way_in_which_a_sandbox_ends_has_its_verdict():
    reasons = [words[0] for words in documented("lifetime.md", "Why a sandbox ended") if words != ["reason"]]
    assert {reason: said(judge_run(sandbox(reason), [])) for reason in reasons} == ENDINGS
    assert said(judge_run(sandbox("from_a_later_release"), [])) == "unknown from_a_later_release"


def test_the_manual_has_every_reason_under_its_verdict():
    for verdict, heading in ("user", "The user's doing"), ("platform", "The platform's doing"):
        listed = {word for words in documented("reports.md", heading) for word in words} - {"reason"}
        assert listed == {reason for reason, its in verdicts._VERDICTS.items() if its == verdict}


EXITED = "container main exited with code {} ({}); its last output: exited with code 0 (Completed)"
RUNS = {
    "unharmed": (sandbox(), [], "pending None"),
    "harmed, and runs on": (sandbox(), [incident("node_lost", 5)], "platform node_lost"),
    "released after a loss": (
        sandbox("released", loss=loss_of("s", "changes", "evicted", 5)),
        [],
        "platform evicted",
    ),
    "a restart without a cause": (sandbox("released", restarted_at=5), [], "unknown restarted"),
    "a restart for an image": (
        sandbox("released", restarted_at=5),
        [incident("updated", 5, is_restart=True)],
        "user released",
    ),
    "the first harm decides": (sandbox("evicted"), [incident("out_of_memory", 5)], "user out_of_memory"),
    "also over an exit": (sandbox("exited"), [incident("outage", 5)], "platform outage"),
    "its own limit": (sandbox("out_of_memory"), [incident("out_of_memory", 999)], "user out_of_memory"),
    "the node's Event came late": (
        sandbox("out_of_memory"),
        [incident("out_of_memory", 999), incident("node_out_of_memory", 999)],
        "platform node_out_of_memory",
    ),
    "a doubt that the platform settles": (
        sandbox("node_lost"),
        [incident("killed", 5)],
        "platform node_lost",
    ),
    "a doubt that a later exit leaves": (sandbox("exited"), [incident("killed", 5)], "unknown killed"),
    "a doubt that a release leaves": (
        sandbox("released"),
        [incident("unreachable", 999)],
        "unknown unreachable",
    ),
    "a doubt that the same event settles": (sandbox("exited"), [incident("unreachable", 999)], "user exited"),
    "killed from outside": (sandbox("exited", EXITED.format(137, "Error")), [], "unknown killed"),
    "lost in a reboot": (sandbox("exited", EXITED.format(255, "Unknown")), [], "platform node_lost"),
    "perhaps our agent": (sandbox("exited", EXITED.format(1, "Error"), has_agent=True), [], "unknown failed"),
    "due in an outage": (sandbox("expired"), [incident("overdue", 1000)], "platform outage"),
    "due just after one": (sandbox("expired"), [incident("postponed", 1000)], "unknown expired_after_outage"),
    "extended after one": (sandbox("expired"), [incident("overdue", 500)], "user expired"),
    "released after one": (sandbox("released"), [incident("overdue", 1000)], "user released"),
    "a resume that failed": (sandbox("expired"), [incident("resume_failed", 1001)], "platform resume_failed"),
}


@pytest.mark.parametrize("name", RUNS)
def test_a_run(name):
    seen, incidents, expected = RUNS[name]
    assert said(judge_run(seen, incidents)) == said(judge_run(seen, incidents[::-1])) == expected


def test_no_run_that_the_platform_broke_first_counts_against_its_user():
    chance, harms = random.Random(1), ["evicted", "node_lost", "pod_lost", "outage", "node_out_of_memory"]
    for _ in range(300):
        later = [
            incident(chance.choice([*ENDINGS, *harms]), chance.uniform(5, 900))
            for _ in range(chance.randrange(4))
        ]
        incidents = chance.sample([incident(chance.choice(harms), 5), *later], len(later) + 1)
        judgement = judge_run(sandbox(chance.choice([None, *ENDINGS])), incidents)
        assert (judgement.verdict, judgement.run_again) == ("platform", True)


def test_every_error_of_a_claim_has_its_verdict():
    found = {code.value: judge_failure(attempt(code=code)) for code in Code}
    platforms = {code for code, judgement in found.items() if judgement.verdict == "platform"}
    assert platforms == {"no_stock", "timeout", "overloaded", "unavailable", "setup_failed"}
    assert {found[code].verdict for code in found.keys() - platforms} == {"user"}
    assert {code for code, judgement in found.items() if judgement.run_again} == platforms | {
        "quota_exceeded"
    }
    assert said(judge_failure(attempt(code="data_loss", has_snapshot=True))) == "platform data_loss"
    assert said(judge_failure(attempt(code="cancelled", in_outage=True))) == "platform outage"
    assert said(judge_failure(attempt(code="cancelled"), forced_at=[2])) == "user cancelled"


def test_a_row_follows_the_last_try_and_never_a_conflict_or_a_sandbox_that_was_given_up():
    failed, served = (
        ("failed", attempt(0, 10, code="no_stock")),
        ("served", attempt(20, 23, sandbox="s", warm=True)),
    )
    conflict, waiting = (
        ("refused", attempt(30, 30, code="conflict")),
        ("waiting", attempt(20, 21, timeout=60, warm=False)),
    )
    given_up = sandbox("abandoned", sandbox="other")

    def row(*attempts, held=None, now=40):
        found = row_of("c", Facts(list(attempts), [given_up]), held, now)
        return found.state, found.reason, found.wait_seconds, found.warm

    assert row(conflict) == ("failed", "conflict", 0, None)
    assert row(("waiting", attempt(0, 1)), failed, conflict) == ("failed", "no_stock", 10, None)
    assert row(failed, waiting, conflict) == ("waiting", None, 20, None)
    assert row(waiting, now=1000) == ("failed", "vanished", None, None)
    assert row(failed, waiting, served, conflict, held=sandbox()) == ("running", None, 3, False)
    assert row(served) == ("ended", "vanished", 3, True)
    assert row(served, ("failed", attempt(2 * DAY, 2 * DAY, code="timeout")))[:2] == ("failed", "timeout")
    assert row_of("c", Facts(endings=[given_up]), None, 40) is None


def test_a_peak_spans_the_agents_starts():
    uses = [
        Use(sandbox=name, at=at, memory_bytes=memory, cpus=at, cpu_seconds=2)
        for name, at, memory in (("s", 1, 9), ("s", 2, 5), ("other", 3, 99))
    ]
    peak = row_of("c", Facts(uses=uses), sandbox(), 40).peak
    assert (peak.memory_bytes, peak.cpus, peak.cpu_seconds, peak.measured_at.timestamp()) == (9, 2, 4, 2)


def test_a_report_says_why_it_may_lack_rows():
    def gaps(begin=7, now=DAY, lost_at=None, held=(), **head):
        table = Table()
        table.add(WHOLE, "head", Head(begin=7, started_at=5000, updated_at=0, namespaces=[], **head).encode())
        if begin:
            table.add(WHOLE, "begin", b"{}", begin)
        table.see(held)
        for claim in table.open_claims():
            table.tally(claim, now)
        return [gap.reason for gap in table.gaps(7 * DAY, lost_at, now)]

    assert gaps() == gaps(lost_at=1) == []
    assert gaps(begin=None) == gaps(begin=8) == ["share"]
    assert gaps(begin=None, now=8 * DAY) == ["retention"]
    assert gaps(lost_at=4000) == gaps(lost_at=1, held=[sandbox()]) == ["nats_lost"]
    assert gaps(has_dropped=True) == gaps(held=[sandbox()]) == ["not_stored"]


def test_a_report_warns_of_the_claims_that_were_announced_until_each_has_a_row():
    table = Table()

    def warnings_after(claim, part, fact):
        table.add(claim, part, fact.encode())
        for each in table.open_claims():
            table.tally(each, 5)
        return [gap.message.partition(";")[0] for gap in table.gaps(DAY, None, 5)]

    missing = "{} of its claims have not arrived, the first of which is run-{}"
    assert warnings_after("run-0", "failed", attempt(code="no_stock")) == []
    assert warnings_after(WHOLE, "plan", Plan(stem="run", count=20)) == [missing.format(19, 1)]
    assert warnings_after("run-1", "waiting", attempt()) == [missing.format(18, 2)]
    stop = Stop(stem="run", count=20, namespace="n", at=2, code="no_stock")
    assert warnings_after(WHOLE, "stop-run", stop) == []


def test_claims_are_ordered_as_people_count():
    claims = ["a", "run-1", "run-9", "run-10", "run-10-2", "run-10-11", "run-a"]
    assert sorted(set(claims), key=in_order) == claims
    assert in_order("run-01") != in_order("run-1")


def test_the_summary_counts_only_what_is_known():
    served = [Tally(f"c{n}", "user", "released", n <= 150, float(n), False) for n in range(1, 201)]
    summary = summarize([*served, Tally("x", "platform", "no_stock", None, None, True)])
    assert (summary.claims, summary.warm_share, summary.run_again) == (201, 0.75, ["x"])
    assert dict(summary.wait_seconds) == {"p50": 100, "p90": 180, "p99": 198, "max": 200}
    assert (summarize([]).warm_share, summarize([]).wait_seconds) == (None, None)


@pytest.mark.parametrize(
    "text", ["=1+1", " +1", "-1", "@x", "\t=1", "\r=1", "\uff1d1", 'a","=1', "a\n=1", "a;=1", "\x1b[2J"]
)
def test_text_in_a_csv_stays_text(text):
    written = as_csv([ReportRow(claim="c", state="ended", verdict="user", message=text)])
    [row] = csv.DictReader(io.StringIO(written))
    assert (len(written.splitlines()), row["waitSeconds"], row["runAgain"]) == (2, "", "false")
    assert row["message"].isprintable()
    assert row["message"][0] in "'\\a"
    assert row["message"].endswith(text[-1])
