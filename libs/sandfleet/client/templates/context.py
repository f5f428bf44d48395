"""The folder from which a build copies files: its ignore file, and what a COPY selects."""

import posixpath
import re
import stat
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from wcmatch import glob

from sandfleet.messages.labels import quoted

IGNORE_FILE = ".dockerignore"
MAX_ENTRIES = 1_000_000
_FLAGS = glob.DOTGLOB | glob.FORCEUNIX
# The builder reads a step's source up to the first name with one of these.
_GLOB_CHARACTERS = frozenset("*?[{")


@dataclass(frozen=True)
class Selection:
    """The content of one upload."""

    source: str
    """As the step gives it. Of the archive, the builder copies what is at or below this."""
    paths: dict[str, Path]
    """Each file, folder and link, by its name in the archive."""
    matches: list[Path]
    """What the sources themselves name."""


class IgnoreRules:
    """The last line that matches a path, or a folder above it, decides."""

    def __init__(self, text: str) -> None:
        self._rules = []
        self._excepted_tops: list[str] = []
        for line in text.splitlines():
            pattern = line.strip().removeprefix("!").strip()
            if pattern and not line.startswith("#"):
                # Docker's ** also spans folders where it begins a name.
                pattern = re.sub(r"(^|/)\*\*(?=[^/])", r"\1**/*", posixpath.normpath(pattern).lstrip("/"))
                is_exception = line.lstrip().startswith("!")
                matcher = glob.compile([pattern, f"{pattern}/**"], flags=_FLAGS | glob.GLOBSTAR)
                self._rules.append((matcher, is_exception))
                self._excepted_tops += [pattern.partition("/")[0]] if is_exception and "/" in pattern else []

    def ignores(self, path: str) -> bool:
        matching = (not is_exception for matcher, is_exception in self._rules[::-1] if matcher.match(path))
        return path != "." and next(matching, False)

    def may_except_within(self, folder: str) -> bool:
        return glob.globmatch(folder.partition("/")[0], self._excepted_tops, flags=_FLAGS)


class Context:
    """Its methods raise `ValueError` and `OSError`."""

    def __init__(self, folder: Path, dockerfile: Path | None = None) -> None:
        if not folder.is_dir():
            raise ValueError(f"the context {folder} is not a folder")
        self._folder = folder.resolve()
        own = [dockerfile.with_name(dockerfile.name + IGNORE_FILE)] if dockerfile else []
        ignore_file = next(filter(Path.is_file, [*own, folder / IGNORE_FILE]), None)
        self._rules = IgnoreRules(read_text(ignore_file) if ignore_file else "")

    def select(self, sources: Sequence[str], destination: str) -> Selection:
        """The selection is empty only if every source is a glob."""
        patterns = [posixpath.normpath(source.lstrip("/")) for source in sources]
        matches = {name: found for pattern in patterns for name, found in self._matches(pattern)}
        source, prefix = ",".join(patterns), ""
        if _GLOB_CHARACTERS.isdisjoint(source.partition("/")[0]):
            source = f"{{{source}}}"  # So that it stands for the whole archive.
        if len(matches) == 1:
            [(name, (real, _))] = matches.items()
            if real.is_dir() and _GLOB_CHARACTERS.isdisjoint(name):
                source = prefix = name
            elif not real.is_dir() and _GLOB_CHARACTERS.isdisjoint(posixpath.basename(name)):
                source = name if _GLOB_CHARACTERS.isdisjoint(name) else posixpath.basename(name)
                prefix = posixpath.dirname(source)
            elif not real.is_dir() and not destination.endswith(("/", "/.")) and destination != ".":
                raise ValueError(f"{quoted(name)} can only be copied into a folder, which ends in /")
        paths: dict[str, Path] = {}
        for name, (real, entries) in matches.items():
            for path in entries:
                inner = path.relative_to(real).as_posix() if real.is_dir() else posixpath.basename(name)
                paths[posixpath.normpath(posixpath.join(prefix, inner))] = path
        return Selection(source, paths, [real for real, _ in matches.values()])

    def _matches(self, pattern: str) -> Iterator[tuple[str, tuple[Path, list[Path]]]]:
        """Each name that matches, with its real path and all that is to be copied of it."""
        if pattern.partition("/")[0] == "..":
            raise ValueError(f"{quoted(pattern)} is outside the context {self._folder}")
        is_glob = glob.is_magic(pattern, flags=_FLAGS)
        names = sorted(glob.glob(pattern, flags=_FLAGS, root_dir=self._folder)) if is_glob else [pattern]
        for name in names:
            if not (self._folder / name).exists():
                raise ValueError(f"{quoted(name)} is not in the context {self._folder}")
            if not (real := (self._folder / name).resolve()).is_relative_to(self._folder):
                raise ValueError(f"{quoted(name)} is a link that leads outside the context {self._folder}")
            is_ignored_link = real != self._folder / name and self._rules.ignores(name)
            if not is_ignored_link and (entries := self._entries(real)):
                yield name, (real, entries)
            elif not is_glob:
                raise ValueError(f"{quoted(name)} is left out by {IGNORE_FILE}")

    def _entries(self, top: Path) -> list[Path]:
        """A folder comes before its content. Links within are not followed, and sockets are left out."""
        entries, pending = [], [top]
        while pending:
            path = pending.pop()
            name, mode = path.relative_to(self._folder).as_posix(), path.lstat().st_mode
            is_ignored = self._rules.ignores(name)
            if stat.S_ISDIR(mode) and (not is_ignored or self._rules.may_except_within(name)):
                pending += sorted(path.iterdir(), reverse=True)
            if is_ignored or stat.S_ISSOCK(mode):
                continue
            if not (stat.S_ISDIR(mode) or stat.S_ISREG(mode) or stat.S_ISLNK(mode)):
                raise ValueError(f"{quoted(name)} is neither a file, a folder nor a link")
            entries.append(path)
            if len(entries) > MAX_ENTRIES:
                raise ValueError(f"{top} has over {MAX_ENTRIES} files; leave some out in {IGNORE_FILE}")
        return entries


def read_text(path: Path) -> str:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object[: error.start].count(b"\n") + 1
        raise ValueError(f"{path} line {line} is not UTF-8: save the file as that") from None
    if "\0" in text:
        raise ValueError(f"{path} is not UTF-8: save the file as that")
    return text
