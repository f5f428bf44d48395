"""Draws the first table of the figures page: how much of what its target allows each figure takes."""

import re
from dataclasses import dataclass
from html import escape
from pathlib import Path

DOCS = Path(__file__).parents[2] / "docs"
PAGE, CHART = DOCS / "reference/figures.md", DOCS / "images/targets.svg"
HEADING = "## Against the targets"
LABEL_WIDTH, TARGET_WIDTH, NOTE_WIDTH, ROW_HEIGHT = 400, 220, 220, 28
MET, MISSED = "#2b6cb0", "#c05621"
_LINK = re.compile(r"\[(.*?)\]\(.*?\)")
_NUMBER = re.compile(r"[\d.]+")


@dataclass(frozen=True)
class Row:
    measure: str
    figure: str
    target: str

    @property
    def share(self):
        """Above 1 is a miss, whichever way the target points."""
        figure, target = (float(_NUMBER.search(text)[0]) for text in (self.figure, self.target))
        return target / figure if self.target.startswith("At least") else figure / target


def rows_of(page):
    section = page.split(HEADING)[1].split("\n## ")[0]
    lines = [line for line in section.splitlines() if line.startswith("|")][2:]
    cells = [_LINK.sub(r"\1", line).replace("**", "").strip("| ").split(" | ") for line in lines]
    return [Row(row[0], *row[-2:]) for row in cells if _NUMBER.match(row[-2])]


def draw(rows):
    limit, height = LABEL_WIDTH + TARGET_WIDTH, ROW_HEIGHT * (len(rows) + 2)
    notes = LABEL_WIDTH + round(TARGET_WIDTH * max(1, *(row.share for row in rows))) + 12
    parts = [
        f'<svg viewBox="0 0 {notes + NOTE_WIDTH} {height}" xmlns="http://www.w3.org/2000/svg"'
        ' font-family="sans-serif" font-size="14">',
        '<rect width="100%" height="100%" fill="white"/>',
        f'<text x="{limit}" y="20" text-anchor="middle">The target. Shorter is better</text>',
    ]
    for number, row in enumerate(rows, 1):
        top, colour = ROW_HEIGHT * number + 8, MISSED if row.share > 1 else MET
        parts += [
            f'<text x="{LABEL_WIDTH - 12}" y="{top + 14}" text-anchor="end">{escape(row.measure)}</text>',
            f'<rect x="{LABEL_WIDTH}" y="{top}" width="{TARGET_WIDTH * row.share:.0f}" height="18"'
            f' fill="{colour}"/>',
            f'<text x="{notes}" y="{top + 14}">{escape(f"{row.figure} ({row.target})")}</text>',
        ]
    parts.append(f'<path d="M{limit} {ROW_HEIGHT}V{height - 16}" stroke="black" stroke-dasharray="4"/>')
    return "\n".join([*parts, "</svg>", ""])


if __name__ == "__main__":
    CHART.write_text(draw(rows_of(PAGE.read_text())))
