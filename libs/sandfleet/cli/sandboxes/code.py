"""`sandfleet code`."""

import base64
import itertools
import json
import sys
from functools import partial
from pathlib import Path
from typing import Annotated, Any, TextIO, Unpack, cast

import typer

from sandfleet.cli.sandboxes.execute import BROKEN_PIPE, standard_input
from sandfleet.cli.shared.client_command import client_command
from sandfleet.cli.shared.options import ClaimId, Output, SandboxId
from sandfleet.cli.shared.output import Format, fail, printable, printable_lines, write_all
from sandfleet.client import AsyncClient, CodeResult, Execution
from sandfleet.client.code import CellOptions, CodeOptions

MAX_CODE_BYTES = 4 << 20
MAX_SAVED_FILES = 1000
LANGUAGES_BY_SUFFIX = {".sh": "bash", ".js": "js", ".mjs": "js", ".cjs": "js", ".ts": "ts", ".r": "r"}
SAVED_FORMATS = {
    **{name: name for name in ("png", "jpeg", "pdf", "svg", "html", "json")},
    "markdown": "md",
    "latex": "tex",
    "data": "data.json",
    "chart": "chart.json",
}

app = typer.Typer()


class CommandOptions(CellOptions, total=False):
    context: Annotated[str | None, "Run it in the context with this id."]
    timeout_seconds: Annotated[float | None, "When to interrupt it. By default never."]


@app.command()
@client_command
async def code(
    client: AsyncClient,
    sandbox: SandboxId = None,
    source: Annotated[str | None, typer.Argument(metavar="[CODE]", help="By default standard input.")] = None,
    claim: ClaimId = None,
    file: Annotated[
        Path | None, typer.Option("--file", "-f", help="Run this file. Its suffix may tell the language.")
    ] = None,
    save: Annotated[
        Path | None, typer.Option(metavar="FOLDER", help="Save pictures, tables and charts there.")
    ] = None,
    output: Output = Format.TABLE,
    **options: Unpack[CommandOptions],
) -> None:
    """Run a cell of code in a sandbox, and exit with 1 if it fails. Ctrl-C interrupts it."""
    if claim and source is None:
        sandbox, source = None, sandbox
    if file and source is not None:
        raise typer.BadParameter("give either code or a file", param_hint="--file")
    given = cast("CodeOptions", options) | {"timeout_seconds": options["timeout_seconds"] or None}
    if file and not (given["language"] or given["context"]):
        given["language"] = LANGUAGES_BY_SUFFIX.get(file.suffix.lower())
    found = await client.get(sandbox, claim=claim)
    try:
        saver, text = _Saver(save), await _read(file) if source is None else source
        if output is Format.JSON:
            execution = await found.run_code(text, **given)
            typer.echo(json.dumps(_plain(execution, saver), indent=2))
        else:
            given |= {"on_stdout": partial(_print, sys.stdout), "on_stderr": partial(_print, sys.stderr)}
            given["on_result"] = partial(_show, saver)
            if error := (execution := await found.run_code(text, **given)).error:
                _print(sys.stderr, f"{error.traceback.rstrip() or f'{error.name}: {error.value}'}\n")
    except BrokenPipeError:
        raise typer.Exit(BROKEN_PIPE) from None
    except OSError as failure:
        fail(str(failure))
    raise typer.Exit(1 if execution.error else 0)


class _Saver:
    """Numbers the results from the first number that the folder has not used, and so replaces nothing."""

    def __init__(self, folder: Path | None) -> None:
        self.folder = folder
        self._saved = 0
        if folder:
            folder.mkdir(parents=True, exist_ok=True)
        used = {path.name.partition(".")[0] for path in folder.iterdir()} if folder else set()
        self._stems = (stem for number in itertools.count(1) if (stem := f"result-{number}") not in used)

    def save(self, result: CodeResult) -> list[str]:
        if not (self.folder and (names := _formats_to_save(result))):
            return []
        self._saved += len(names)
        if self._saved > MAX_SAVED_FILES:
            fail(f"the cell's results are over {MAX_SAVED_FILES} files")
        stem = next(self._stems)
        paths = [self.folder / f"{stem}.{SAVED_FORMATS[name]}" for name in names]
        for name, path in zip(names, paths, strict=True):
            value = getattr(result, name)
            content = json.dumps(value) if path.suffix == ".json" else value
            with path.open("xb") as file:
                file.write(content if isinstance(content, bytes) else content.encode(errors="replace"))
        return list(map(str, paths))


async def _read(file: Path | None) -> str:
    if file:
        with file.open("rb") as opened:
            data = opened.read(MAX_CODE_BYTES + 1)
    else:
        data = b""
        async for chunk in standard_input():
            if len(data := data + chunk) > MAX_CODE_BYTES:
                break
    if len(data) > MAX_CODE_BYTES:
        fail(f"the code is over {MAX_CODE_BYTES >> 20} MiB")
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError:
        fail("the code is not UTF-8")


def _formats_to_save(result: CodeResult) -> list[str]:
    return [name for name in SAVED_FORMATS if getattr(result, name) is not None]


def _print(file: TextIO, text: str) -> None:
    write_all(file, (printable_lines(text) if file.isatty() else text).encode(errors="replace"))


def _show(saver: _Saver, result: CodeResult) -> None:
    if result.text is not None:
        _print(sys.stdout, f"{result.text}\n")
    for path in saver.save(result):
        typer.echo(f"saved {printable(path)}", err=True)
    if not saver.folder and (result.png or result.jpeg or result.pdf or result.svg):
        typer.echo("(a picture, which --save FOLDER would keep)", err=True)


def _plain(execution: Execution, saver: _Saver) -> dict[str, Any]:
    results = []
    for result in execution.results:
        formats = {
            name: base64.b64encode(value).decode() if isinstance(value, bytes) else value
            for name, value in vars(result).items()
            if value is not None and name != "is_main" and (value or name != "extra")
        }
        saved = {"saved": paths} if (paths := saver.save(result)) else {}
        results.append({"isMain": result.is_main, **formats, **saved})
    return {
        "stdout": execution.stdout,
        "stderr": execution.stderr,
        "results": results,
        "error": vars(execution.error) if execution.error else None,
        "executionCount": execution.execution_count,
    }
