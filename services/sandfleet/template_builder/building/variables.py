"""Expands variables in a step's text, as a Dockerfile does. No shell sees it. Pure."""

import re
from collections.abc import Mapping

from sandfleet.messages.errors import Code, SandfleetError
from sandfleet.resources.sandboxes.templates import MAX_PREPARATION_BYTES

_NAME = r"[A-Za-z_][A-Za-z0-9_]*"
# The word after the operator may hold one more level of braces.
_VARIABLE = re.compile(
    rf"\\\$|\$(?P<bare>{_NAME})"
    rf"|\$\{{(?P<name>{_NAME})(?:(?P<operator>:?[-+])(?P<word>(?:[^{{}}]|\{{[^{{}}]*\}})*))?\}}"
)


def expand(text: str, variables: Mapping[str, str]) -> str:
    r"""Knows $A, ${A}, ${A:-default}, ${A:+other} and \$. A variable that is not set is empty."""
    size = 0

    def value_of(found: re.Match[str]) -> str:
        nonlocal size
        if not (name := found["bare"] or found["name"]):
            return "$"
        value, operator = variables.get(name, ""), found["operator"]
        if operator:
            is_set = bool(value) if operator.startswith(":") else name in variables
            if is_set == operator.endswith("+"):
                value = expand(found["word"], variables)
        if (size := size + len(value)) > MAX_PREPARATION_BYTES:
            raise too_large()
        return value

    return _VARIABLE.sub(value_of, text)


def too_large() -> SandfleetError:
    limit = MAX_PREPARATION_BYTES >> 10
    return SandfleetError(Code.INVALID, f"a template's variables and commands may have {limit} KiB in all")
