"""The syntax of label and field selectors."""

import re
from collections.abc import Iterator

from sandfleet.inventory.matching import INTEGER
from sandfleet.inventory.query import FieldTest, LabelTest, Operator, Path
from sandfleet.messages.labels import is_key, is_value
from sandfleet.search.status import BadRequest, quoted

MAX_TERMS = 32
MAX_VALUES = 500
MAX_PATH_STEPS = 32

_OPERATORS = {
    "=": Operator.IN,
    "==": Operator.IN,
    "in": Operator.IN,
    "!=": Operator.NOT_IN,
    "notin": Operator.NOT_IN,
    ">": Operator.GREATER,
    "<": Operator.LESS,
}
_QUOTED = r"""(?:'[^']*+'|"[^"]*+")"""
_TERM = re.compile(
    rf"""\s*+(?P<absent>!\s*+)?
    (?P<subject>(?:{_QUOTED}|[^\s,=!<>()'"])++)
    (?: \s*+(?P<sign>==|!=|=|<|>)(?P<value>(?:\\.|[^\\,=])*+)
      | \s++(?P<word>in|notin)\s*+\((?P<values>(?:\\.|[^\\()])*+)\) )?
    \s*+(?:,(?=.)|\Z)""",
    re.VERBOSE | re.DOTALL,
)
_LISTED_VALUE = re.compile(r"((?:\\.|[^\\,])*+),", re.DOTALL)
_STEP = re.compile(
    rf"""\.(?P<key>[^.\[\]'"]++)|\.(?P<dotted>{_QUOTED})|\.?\[(?:(?P<inner>{_QUOTED})|(?P<index>[0-9]{{1,9}})|\*?)\]"""
)


def is_search_label(key: str) -> bool:
    return "clusterpedia.io" in key


def parse_labels(selector: str) -> list[LabelTest]:
    """A search label's values need not be label values, so that they can be times and RBAC names."""
    tests = [LabelTest(*term) for term in _terms("label selector", selector)]
    for key, operator, values in tests:
        if not is_key(key):
            raise BadRequest(f"label selector: {quoted(key)} is not a label key")
        is_comparison = operator in (Operator.GREATER, Operator.LESS)
        fits, wanted = (INTEGER.fullmatch, "an integer") if is_comparison else (is_value, "a label value")
        for value in () if is_search_label(key) else values:
            if not fits(value):
                raise BadRequest(f"label selector: {quoted(value)}, given for {key}, is not {wanted}")
    return tests


def parse_fields(selector: str) -> list[FieldTest]:
    tests = []
    for subject, operator, values in _terms("field selector", selector):
        if operator in (Operator.GREATER, Operator.LESS):
            raise BadRequest(
                f"field selector: {quoted(subject)} compares as text, so not with {operator.value}"
            )
        tests.append(FieldTest(_path(subject), operator, values))
    return tests


def _terms(what: str, selector: str) -> Iterator[tuple[str, Operator, tuple[str, ...]]]:
    selector = selector.strip()
    position = terms = value_count = 0
    while position < len(selector):
        term = _TERM.match(selector, position)
        if not term or (term["absent"] and (term["sign"] or term["word"])):
            raise BadRequest(f"{what}: cannot read {quoted(selector[position:])}")
        position = term.end()
        if term["sign"]:
            operator, raw = _OPERATORS[term["sign"]], [term["value"]]
        elif term["word"]:
            operator, raw = _OPERATORS[term["word"]], _LISTED_VALUE.findall(term["values"] + ",")
        else:
            operator, raw = Operator.ABSENT if term["absent"] else Operator.EXISTS, []
        terms, value_count = terms + 1, value_count + len(raw)
        if terms > MAX_TERMS or value_count > MAX_VALUES:
            raise BadRequest(f"{what}: more than {MAX_TERMS} terms or {MAX_VALUES} values")
        yield term["subject"], operator, tuple(re.sub(r"\\(.)", r"\1", value.strip()) for value in raw)


def _path(text: str) -> Path:
    dotted = text if text.startswith(".") else f".{text}"
    steps: list[str | int | None] = []
    position = 0
    while position < len(dotted):
        if not (step := _STEP.match(dotted, position)) or len(steps) == MAX_PATH_STEPS:
            raise BadRequest(
                f"field selector: {quoted(text)} is not a path of at most {MAX_PATH_STEPS} steps"
            )
        position = step.end()
        if in_quotes := step["dotted"] or step["inner"]:
            steps.append(in_quotes[1:-1])
        else:
            steps.append(step["key"] or (int(step["index"]) if step["index"] else None))
    return tuple(steps)
