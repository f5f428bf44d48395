"""`sandfleet report` and `sandfleet batches`."""

import sys
from datetime import datetime
from enum import StrEnum
from typing import Annotated, Unpack

import typer
from rich.filesize import decimal

from sandfleet.cli.shared.client_command import client_command
from sandfleet.cli.shared.options import Output
from sandfleet.cli.shared.output import Format, print_json, print_table, printable, write_all
from sandfleet.client import AsyncClient, BatchInfo, Report, ReportRow, ReportSummary
from sandfleet.client.report_csv import as_csv
from sandfleet.client.reports import BatchesOptions, ReportOptions

NAMED_CLAIMS = 20

app = typer.Typer()


class ReportFormat(StrEnum):
    TABLE = "table"
    JSON = "json"
    CSV = "csv"


Batch = Annotated[str, typer.Option("--batch", help="The name of a batch of claims.")]
ReportOutput = Annotated[
    ReportFormat, typer.Option("--output", "-o", help="A table for people, JSON, or the rows as CSV.")
]


@app.command()
@client_command
async def report(
    client: AsyncClient,
    batch: Batch,
    output: ReportOutput = ReportFormat.TABLE,
    **options: Unpack[ReportOptions],
) -> None:
    """Show how each run of a batch ended, whose doing that was, and which to run again."""
    show_report(await client.report(batch, **checked(options, output)), output)


@app.command()
@client_command
async def batches(
    client: AsyncClient, output: Output = Format.TABLE, **options: Unpack[BatchesOptions]
) -> None:
    """List the batches that have a report."""
    show_batches(await client.batches(**options), output)


def checked(options: ReportOptions, output: ReportFormat) -> ReportOptions:
    if output is ReportFormat.CSV and options.get("summary_only"):
        raise typer.BadParameter("CSV has only the rows", param_hint="--summary-only")
    return options


def show_report(found: Report, output: ReportFormat) -> None:
    if output is ReportFormat.JSON:
        print_json(found.plain())
    elif output is ReportFormat.CSV:
        write_all(sys.stdout, as_csv(found.rows).encode())
    else:
        if found.rows:
            header = ("CLAIM", "VERDICT", "REASON", "STATE", "WAITED", "START", "CLUSTER", "ENDED")
            print_table([(*header, "PEAK MEMORY", "PEAK CPUS", "MESSAGE"), *map(_cells, found.rows)])
            typer.echo()
        print_table(_summary_lines(found.summary))
    for gap in found.incomplete:
        typer.echo(f"warning: this report may be incomplete: {printable(gap.message)}", err=True)


def show_batches(found: list[BatchInfo], output: Format, *, with_owner: bool = False) -> None:
    if output is Format.JSON:
        print_json({"batches": [each.plain() for each in found]})
        return
    rows = [
        (each.owner, each.name, ",".join(each.namespaces), _time(each.started_at), _time(each.updated_at))
        for each in found
    ]
    print_table(
        row[0 if with_owner else 1 :]
        for row in [("OWNER", "BATCH", "NAMESPACE", "STARTED", "CHANGED"), *rows]
    )


def _cells(row: ReportRow) -> tuple[object, ...]:
    unknown = "unknown" if row.sandbox else "-"
    return (
        row.claim,
        row.verdict,
        row.reason or "-",
        row.state,
        unknown if row.wait_seconds is None else _seconds(row.wait_seconds),
        unknown if row.warm is None else "warm" if row.warm else "cold",
        row.cluster or "-",
        _time(row.ended_at) if row.ended_at else "unknown" if row.state == "ended" else "-",
        decimal(row.peak.memory_bytes) if row.peak else unknown,
        f"{row.peak.cpus:.2f}" if row.peak else unknown,
        row.message,
    )


def _summary_lines(summary: ReportSummary) -> list[tuple[str, object]]:
    lines: list[tuple[str, object]] = [("claims", summary.claims)]
    if summary.warm_share is not None:
        lines.append(("warm", f"{summary.warm_share:.1%}"))
    if waits := summary.wait_seconds:
        lines.append(("waited", ", ".join(f"{name} {_seconds(seconds)}" for name, seconds in waits)))
    for verdict, count in summary.verdicts.items():
        reasons = ", ".join(f"{each} {reason}" for reason, each in summary.reasons.get(verdict, {}).items())
        lines.append((verdict, f"{count}: {reasons}" if reasons else count))
    named, others = " ".join(summary.run_again[:NAMED_CLAIMS]), summary.run_again_count - NAMED_CLAIMS
    more = f" and {others} more, which --only-run-again lists" if others > 0 else ""
    return [*lines, ("run again", f"{summary.run_again_count}: {named}{more}" if named else "none")]


def _seconds(seconds: float) -> str:
    return f"{seconds * 1000:.0f} ms" if seconds < 1 else f"{seconds:.1f} s"


def _time(time: datetime) -> str:
    return f"{time.astimezone():%Y-%m-%d %H:%M:%S}"
