"""Writes every generated file, or checks that each is up to date. Run it in the repository's root."""

from pathlib import Path
from typing import Annotated

import typer

from sandfleet.cli.codegen import chart, reference, schemas


def main(check: Annotated[bool, typer.Option("--check", help="Write nothing.")] = False) -> None:
    generators = {"schemas": schemas, "deploy/chart/generated": chart, "docs/reference": reference}
    wanted = {
        Path(to, name): text for to, each in generators.items() for name, text in each.generate().items()
    }
    paths = {*wanted, *Path("schemas").glob("*/*"), *Path("deploy/chart/generated").iterdir()}
    outdated = sorted(path for path in paths if not path.exists() or path.read_text() != wanted.get(path))
    if check and outdated:
        raise SystemExit(f"These differ from the code; run `make schemas`: {', '.join(map(str, outdated))}")
    for path in outdated:
        if path in wanted:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(wanted[path])
        else:
            path.unlink()


if __name__ == "__main__":
    typer.run(main)
