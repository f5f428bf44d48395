"""Turns a Dockerfile into a build's steps, and refuses by name what a build would not honour. Pure."""

import io
import json
import re
import shlex
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field

from dockerfile_parse import DockerfileParser
from dockerfile_parse.util import WordSplitter

from sandfleet.client.templates.steps import Copy, Env, Run, TemplateStep, User, Workdir
from sandfleet.client.templates.words import NAME, Word, expand
from sandfleet.messages.errors import Code, SandfleetError
from sandfleet.messages.labels import quoted

REFUSED = {
    "VOLUME": "a template has no volumes. Remove the line, and the folder is an ordinary one",
    "HEALTHCHECK": "give its command as the build's ready command",
    "STOPSIGNAL": "a sandbox's processes are killed",
    "ONBUILD": "put the instruction into the templates that build on this one",
}
_DIRECTIVE = re.compile(r"\s*#\s*(syntax|escape|check)\s*=\s*(.*?)\s*", re.IGNORECASE)
_FLAG = re.compile(r"""--((?:[^\s"']|"[^"]*"|'[^']*')+)\s*""")
_HEREDOC = re.compile(r"""\d*<<-?["']?[A-Za-z_]""")
_PLATFORM_ARGUMENT = re.compile(r"(TARGET|BUILD)(PLATFORM|OS|ARCH|VARIANT)")
_REMOTE = re.compile(r"[a-z]+://|git@")


@dataclass(frozen=True)
class Line:
    """A step, and the instruction that it comes from."""

    number: int
    instruction: str
    step: TemplateStep


@dataclass
class Dockerfile:
    image: str = ""
    lines: list[Line] = field(default_factory=list)
    start_command: str | None = None
    notes: list[str] = field(default_factory=list)
    """For the build's log."""


def read_dockerfile(text: str, name: str, arguments: Mapping[str, str]) -> Dockerfile:
    """`name` is for messages. Raises `invalid`."""
    reader, number = _Reader(arguments), 0
    try:
        for number, line in enumerate(text.split("\n"), 1):  # noqa: B007
            if not (directive := _DIRECTIVE.fullmatch(line)):
                break
            _check_directive(directive[1].lower(), directive[2])
        for number, instruction, value in _instructions(text):
            reader.read(number, instruction, value)
    except ValueError as error:
        raise SandfleetError(Code.INVALID, f"{name} line {number}: {error}") from None
    if not reader.result.image:
        raise SandfleetError(Code.INVALID, f"{name} has no FROM")
    if unused := sorted(arguments.keys() - reader.declared):
        raise SandfleetError(Code.INVALID, f"{name} has no ARG for the build argument {quoted(unused[0])}")
    return reader.finish()


def _check_directive(name: str, value: str) -> None:
    if (name == "escape" and value != "\\") or (name == "syntax" and "docker/dockerfile" not in value):
        raise ValueError(f"the directive {name}={value} is not supported")


def _instructions(text: str) -> Iterator[tuple[int, str, str]]:
    # Unlike Docker, the parser ends an instruction at an empty line, and drops one that the file ends within.
    lines = [line if line.strip() else "#" for line in text.split("\n")]
    for each in DockerfileParser(fileobj=io.BytesIO("\n".join([*lines, "", ""]).encode())).structure:
        if not each["content"].lstrip().startswith("#"):
            yield each["startline"] + 1, each["instruction"], each["value"].strip()


class _Reader:
    """Each instruction has a method, which takes its text and raises `ValueError`."""

    def __init__(self, given: Mapping[str, str]) -> None:
        self.result = Dockerfile()
        self.declared: set[str] = set()
        self._given = given
        self._before_from: dict[str, str | None] = {}
        self._arguments: dict[str, str | None] = {}
        self._variables: dict[str, Word] = {}
        self._shell = ["/bin/sh", "-c"]
        self._command: list[str] = []
        self._entrypoint: list[str] = []
        self._entrypoint_takes_command = True
        self._number, self._instruction = 0, ""

    def read(self, number: int, instruction: str, value: str) -> None:
        self._number, self._instruction = number, instruction
        if (instruction, value.upper()) == ("HEALTHCHECK", "NONE"):
            return
        if instruction in REFUSED:
            raise ValueError(f"{instruction} is not supported: {REFUSED[instruction]}")
        readers: dict[str, Callable[[str], None]] = {
            "FROM": self._from,
            "ARG": self._arg,
            "ENV": self._env,
            "RUN": self._run,
            "COPY": self._copy,
            "ADD": self._copy,
            "WORKDIR": lambda path: self._add(Workdir(self._expand(path).for_builder)),
            "USER": lambda user: self._add(User(self._expand(user).for_builder)),
            "SHELL": self._set_shell,
            "CMD": self._set_command,
            "ENTRYPOINT": self._set_entrypoint,
            "EXPOSE": lambda _: self._note("every port of a sandbox can be reached through the gateway"),
            **dict.fromkeys(("LABEL", "MAINTAINER"), lambda _: self._note("a build makes no image")),
        }
        if instruction not in readers:
            raise ValueError(f"{quoted(instruction)} is not an instruction")
        if not self.result.image and instruction not in ("FROM", "ARG"):
            raise ValueError(f"{instruction} comes before FROM")
        if not value:
            raise ValueError(f"{instruction} needs an argument")
        readers[instruction](value)

    def finish(self) -> Dockerfile:
        words = [*self._entrypoint, *(self._command if self._entrypoint_takes_command else ())]
        self.result.start_command = _as_line(words) if words else None
        return self.result

    def _from(self, value: str) -> None:
        if self.result.image:
            raise ValueError("a second FROM is not supported: a build has one stage")
        raw, *stage = _split(self._flags(value)[1]) or [""]
        image = expand(raw, self._arguments, has_image=False).text
        if not image or (stage and (len(stage) != 2 or stage[0].upper() != "AS")):
            raise ValueError("FROM takes an image, and optionally AS and a name")
        if image == "scratch":
            raise ValueError("FROM scratch is not supported: a sandbox needs an image with a shell")
        self.result.image, self._before_from, self._arguments = image, self._arguments, {}
        self._add(User("root"))
        self._add(Workdir("/"))

    def _arg(self, value: str) -> None:
        for name, equals, default in (word.partition("=") for word in _split(value)):
            if not NAME.fullmatch(name):
                raise ValueError(f"{quoted(name)} is not the name of a variable")
            self.declared.add(name)
            if name in self._given:
                self._arguments[name] = self._given[name]
            elif _PLATFORM_ARGUMENT.fullmatch(name):
                raise ValueError(f"{name} is not known before the build: give it as a build argument")
            elif equals:
                self._arguments[name] = self._text(default)
            elif self._arguments.get(name) is None:
                self._arguments[name] = self._before_from.get(name)

    def _env(self, value: str) -> None:
        words = _split(value)
        pairs = [word.split("=", 1) for word in words] if "=" in words[0] else [value.split(None, 1)]
        if any(len(pair) != 2 or not pair[0] for pair in pairs):
            raise ValueError("ENV takes NAME=VALUE pairs; put a value with spaces in quotes")
        variables = {self._text(name): self._expand(raw) for name, raw in pairs}
        self._variables |= variables
        self._add(Env({name: word.for_builder for name, word in variables.items()}))

    def _run(self, value: str) -> None:
        _, command = self._flags(value)
        self._check_no_heredoc(command)
        if not command or not (words := self._words_of(command)):
            raise ValueError("RUN needs a command")
        # Through env, because bash refuses to set such names as UID.
        arguments = [
            f"{name}={text}"
            for name, text in self._arguments.items()
            if text is not None and name not in self._variables
        ]
        self._add(Run(_as_line(["/usr/bin/env", *arguments, *words] if arguments else words)))

    def _copy(self, value: str) -> None:
        flags, paths = self._flags(value, "chown", "chmod", "link")
        self._check_no_heredoc(paths)
        *raw_sources, destination = _json_list(paths) or _split(paths) or [""]
        if not (sources := tuple(map(self._text, raw_sources))):
            raise ValueError(f"{self._instruction} takes one or more sources, and a destination")
        if self._instruction == "ADD" and any(map(_REMOTE.match, sources)):
            raise ValueError("ADD of a URL is not supported: fetch it in a RUN")
        mode = self._text(flags.get("chmod", ""))
        if "chmod" in flags and not re.fullmatch(r"0?[0-7]{1,4}", mode):
            raise ValueError(f"--chmod={mode} is not supported: give an octal mode, such as 755")
        owner = self._expand(flags.get("chown", "")).for_builder or "root"
        self._add(Copy(sources, self._expand(destination).for_builder, owner, int(mode, 8) if mode else None))

    def _set_shell(self, value: str) -> None:
        if not (shell := _json_list(value)):
            raise ValueError('SHELL takes a JSON list, such as ["/bin/bash", "-c"]')
        self._shell = shell

    def _set_command(self, value: str) -> None:
        self._command = self._words_of(value)

    def _set_entrypoint(self, value: str) -> None:
        self._entrypoint = self._words_of(value)
        self._entrypoint_takes_command = _json_list(value) is not None

    def _words_of(self, command: str) -> list[str]:
        words = _json_list(command)
        return [*self._shell, command] if words is None else words

    def _flags(self, value: str, *supported: str) -> tuple[dict[str, str], str]:
        """Returns the leading flags, and the rest."""
        flags = {}
        while found := _FLAG.match(value):
            name, _, flags[name] = found[1].partition("=")
            if name not in supported:
                raise ValueError(f"{self._instruction} --{name} is not supported")
            value = value[found.end() :]
        return flags, value

    def _check_no_heredoc(self, value: str) -> None:
        words = [word for word in _split(value) if not word.startswith("<<<")]
        joined = (word + after if word.endswith(("<<", "<<-")) else word for word, after in _with_next(words))
        if "$((" not in value and any(map(_HEREDOC.match, joined)):
            raise ValueError(f"{self._instruction} with a here-document is not supported: COPY a file")

    def _expand(self, raw: str, *, is_needed_here: bool = False) -> Word:
        """A variable hides an argument of its name. The image may have a value for one that has none."""
        known = {
            name: text
            for name, text in self._arguments.items()
            if name not in self._variables and (text is not None or is_needed_here)
        }
        known |= {name: word.text for name, word in self._variables.items() if word.text is not None}
        return expand(raw, known, has_image=bool(self.result.image))

    def _text(self, raw: str) -> str:
        if (text := self._expand(raw, is_needed_here=True).text) is None:
            raise ValueError(f"{quoted(raw)} uses a variable of the image, which is not known here")
        return text

    def _add(self, step: TemplateStep) -> None:
        self.result.lines.append(Line(self._number, self._instruction, step))

    def _note(self, why: str) -> None:
        self.result.notes.append(f"{self._instruction} on line {self._number} changes nothing: {why}")


def _split(value: str) -> list[str]:
    return list(WordSplitter(value).split(dequote=False))


def _with_next(words: list[str]) -> Iterator[tuple[str, str]]:
    return zip(words, [*words[1:], ""], strict=False)


def _json_list(value: str) -> list[str] | None:
    """The exec form. What is not JSON is the shell form, as in Docker."""
    try:
        words = json.loads(value) if value.startswith("[") else None
    except (ValueError, RecursionError):
        return None
    if words and not all(isinstance(word, str) for word in words):
        raise ValueError("a JSON list must hold only strings")
    return words


def _as_line(words: list[str]) -> str:
    """A line for bash that runs this program, and not a built-in of the same name."""
    return shlex.join(words if "/" in words[0] else ["exec", *words])
