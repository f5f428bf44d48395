"""Kubernetes' dialect of JSONPath, as a CRD's columns use it. It is not that of RFC 9535."""

import operator
import re
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice
from typing import Any

import orjson

MAX_PATH_CHARS = 512
MAX_VALUES_PER_STEP = 10_000

_Step = Callable[[Any], Iterable[Any]]

_QUOTED = r"""(?:"(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*')"""
_NAME = r"(?:[^\s.,\[\]$@{}\\]|\\.)+"
_STEP = re.compile(
    rf"""\s*(?:
        (?P<descend>\.(?=\.))
        | \.(?P<field>{_NAME})
        | \.?\[\?\((?P<filter>(?:{_QUOTED}|[^"')])*)\)\]
        | \.?\[(?P<choices>(?:{_QUOTED}|[^"'\]])*)\]
    )""",
    re.VERBOSE,
)
_COMPARISON = re.compile(rf"""((?:{_QUOTED}|[^"'!<>=])+)(==|!=|<=|>=|<|>)(.+)""")
_OPERATORS = {
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}


class JsonPath:
    """Raises `ValueError` for a path that it cannot read."""

    def __init__(self, path: str) -> None:
        if len(path) > MAX_PATH_CHARS:
            raise ValueError(f"a JSONPath has at most {MAX_PATH_CHARS} characters")
        self._steps: list[_Step] = []
        rest = path.strip()
        rest = rest[1:] if rest.startswith(("$", "@")) else rest
        while rest not in ("", "."):
            found = _STEP.match(rest)
            if not found:
                raise ValueError(f"cannot read the JSONPath {path!r} from {rest!r}")
            self._steps.append(_step(found))
            rest = rest[found.end() :]

    def find(self, root: object) -> list[Any]:
        values = [root]
        for step in self._steps:
            values = list(islice(chain.from_iterable(map(step, values)), MAX_VALUES_PER_STEP))
        return values


def _step(found: re.Match[str]) -> _Step:
    if found["descend"]:
        return _descendants
    if found["field"]:
        return _children if found["field"] == "*" else _field(_unescaped(found["field"]))
    if found["filter"] is not None:
        holds = _predicate(found["filter"])
        return lambda value: filter(holds, value) if isinstance(value, list) else ()
    choices = [_choice(choice.strip()) for choice in found["choices"].split(",")]
    return lambda value: chain.from_iterable(choice(value) for choice in choices)


def _field(name: str) -> _Step:
    return lambda value: [value[name]] if isinstance(value, dict) and name in value else ()


def _children(value: object) -> Iterable[Any]:
    return value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()


def _descendants(value: object) -> Iterator[Any]:
    waiting = [value]
    while waiting:
        yield (value := waiting.pop())
        waiting += reversed([child for child in _children(value) if isinstance(child, dict | list)])


def _choice(choice: str) -> _Step:
    if re.fullmatch(_QUOTED, choice):
        return _field(_unescaped(choice[1:-1]))
    if choice == "*":
        chosen = slice(None)
    elif ":" not in choice:
        chosen = slice(int(choice), int(choice) + 1 or None)
    else:
        bounds = [int(bound) if bound else None for bound in choice.split(":")]
        if len(bounds) > 3 or any(stride is not None and stride < 1 for stride in bounds[2:]):
            raise ValueError(f"{choice!r} is not a slice")
        chosen = slice(*bounds)
    return lambda value: value[chosen] if isinstance(value, list) else ()


def _predicate(condition: str) -> Callable[[Any], bool]:
    comparison = _COMPARISON.fullmatch(condition)
    if not comparison:
        path = JsonPath(condition)
        return lambda item: bool(path.find(item))
    left, compare, right = _operand(comparison[1]), _OPERATORS[comparison[2]], _operand(comparison[3])

    def holds(item: object) -> bool:
        pairs = zip(left(item), right(item), strict=False)
        return any(_are_comparable(one, other) and compare(one, other) for one, other in pairs)

    return holds


def _operand(written: str) -> _Step:
    written = written.strip()
    if written.startswith(("@", ".")):
        return JsonPath(written).find
    literal = _unescaped(written[1:-1]) if re.fullmatch(_QUOTED, written) else orjson.loads(written)
    return lambda _: [literal]


def _are_comparable(one: object, other: object) -> bool:
    types = {type(one), type(other)}
    return types <= {int, float} or types in ({str}, {bool})


def _unescaped(name: str) -> str:
    return re.sub(r"\\(.)", r"\1", name)
