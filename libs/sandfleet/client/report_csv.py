"""A report's rows as CSV."""

import csv
import io
from collections.abc import Iterable

from sandfleet.messages.reports import ReportRow

_OF_THE_PEAK = {
    "peakMemoryBytes": "memoryBytes",
    "peakCpus": "cpus",
    "cpuSeconds": "cpuSeconds",
    "peakMeasuredAt": "measuredAt",
}
COLUMNS = (
    *(field.alias or name for name, field in ReportRow.model_fields.items() if name != "peak"),
    *_OF_THE_PEAK,
)
# With their full-width forms, which some spreadsheets take for the same.
_FORMULA_STARTS = tuple("=+-@\uff1d\uff0b\uff0d\uff20")


def as_csv(rows: Iterable[ReportRow]) -> str:
    """With a header, and one line for each row. What is not known is empty."""
    text = io.StringIO()
    # Every cell is quoted, since a spreadsheet may split at semicolons too.
    writer = csv.writer(text, quoting=csv.QUOTE_ALL)
    writer.writerow(COLUMNS)
    for row in rows:
        fields = row.plain()
        fields |= {column: fields.get("peak", {}).get(name) for column, name in _OF_THE_PEAK.items()}
        writer.writerow(_cell(fields.get(column)) for column in COLUMNS)
    return text.getvalue()


def _cell(value: object) -> object:
    if isinstance(value, bool):
        return str(value).lower()
    if not isinstance(value, str):
        return value
    if not value.isprintable():
        value = "".join(
            char if char.isprintable() else char.encode("unicode_escape").decode() for char in value
        )
    return f"'{value}" if value.lstrip().startswith(_FORMULA_STARTS) else value
