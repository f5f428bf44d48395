"""Draws the README's pictures of the demo and of the console."""

import asyncio
import io
import subprocess
import sys
from pathlib import Path

from rich.console import Console
from rich.terminal_theme import MONOKAI

from tests.console_picture import draw_console

IMAGES = Path(__file__).parent.parent / "docs/images"
DEMO_SECONDS = 600
COLUMNS = 110
# Rich's own frame loads a font from the web.
TERMINAL = """\
<svg viewBox="0 0 {width} {height}" xmlns="http://www.w3.org/2000/svg">
<style>
.{unique_id}-matrix {{ font: {char_height}px/{line_height}px "DejaVu Sans Mono", Menlo, monospace }}
.{unique_id}-title {{ font: bold 18px sans-serif }}
{styles}
</style>
<defs>{lines}</defs>
{chrome}
<g transform="translate({terminal_x}, {terminal_y})" class="{unique_id}-matrix">{matrix}</g>
</svg>
"""


def draw_demo():
    """What a real run prints, down to the event trail, which would double the picture's height."""
    command = [Path(sys.executable).with_name("sandfleet"), "demo"]
    printed = subprocess.check_output(command, text=True, timeout=DEMO_SECONDS)
    shown = printed[: printed.index("== The event trail")].strip()
    console = Console(record=True, width=COLUMNS, file=io.StringIO(), markup=False, highlight=False)
    for line in shown.splitlines():
        console.print(line, style="bold cyan" if line.startswith("==") else None)
    console.save_svg(
        IMAGES / "demo.svg", title="make demo", theme=MONOKAI, code_format=TERMINAL, unique_id="demo"
    )


if __name__ == "__main__":
    IMAGES.mkdir(exist_ok=True)
    draw_demo()
    asyncio.run(draw_console(IMAGES / "console.png"))
