"""Code that sets environment variables, for kernels that are not ours. Jupyter has no message for that."""

import json
import shlex
from collections.abc import Callable, Mapping
from typing import NamedTuple


class Assignment(NamedTuple):
    quote: Callable[[str], str]
    to_set: str
    to_unset: str


def _literal(interpolation: str = "") -> Callable[[str], str]:
    """JSON's strings are also these languages', once their sign for interpolation is escaped."""

    def quote(text: str) -> str:
        quoted = json.dumps(text, ensure_ascii=False)
        return quoted.replace(interpolation, f"\\{interpolation}") if interpolation else quoted

    return quote


_JAVASCRIPT = Assignment(_literal(), "process.env[{}] = {};", "delete process.env[{}];")
ASSIGNMENTS = {
    "bash": Assignment(shlex.quote, "export {}={}", "unset {}"),
    # A JVM cannot change its environment, so a cell reads its variables with System.getProperty.
    "java": Assignment(_literal(), "System.setProperty({}, {});", "System.clearProperty({});"),
    "javascript": _JAVASCRIPT,
    "julia": Assignment(_literal("$"), "ENV[{}] = {}", "delete!(ENV, {})"),
    "python": Assignment(repr, "__import__('os').environ[{}] = {}", "__import__('os').environ.pop({}, None)"),
    "r": Assignment(_literal(), "do.call(Sys.setenv, structure(list({1}), names = {0}))", "Sys.unsetenv({})"),
    "ruby": Assignment(_literal("#"), "ENV[{}] = {}", "ENV.delete({})"),
    "typescript": _JAVASCRIPT,
}


def assignments(language: str, variables: Mapping[str, str | None]) -> str:
    """A variable whose value is None is removed."""
    quote, to_set, to_unset = ASSIGNMENTS[language]
    return "\n".join(
        to_unset.format(quote(name)) if value is None else to_set.format(quote(name), quote(value))
        for name, value in variables.items()
    )
