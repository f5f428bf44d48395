"""A request's search labels and query parameters. Each is honoured or refused."""

import math
import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import UTC, datetime

from sandfleet.inventory.query import NAME, NAMESPACE, FieldTest, LabelTest, Operator, SortColumn, SortKey
from sandfleet.resources.names import FUZZY_NAME_LABEL
from sandfleet.search.selectors import MAX_VALUES, is_search_label, parse_fields, parse_labels
from sandfleet.search.status import BadRequest, quoted

MAX_SENIORITY = 8
MAX_NUMBER = 999_999_999

_PREFIX = "search.clusterpedia.io/"
_PARAMETER_OF_LABEL = {
    "clusters": "clusters",
    "namespaces": "namespaces",
    "names": "names",
    "since": "since",
    "before": "before",
    "owner-uid": "ownerUID",
    "owner-name": "ownerName",
    "owner-gr": "ownerGR",
    "owner-seniority": "ownerSeniority",
    "orderby": "orderby",
    "with-continue": "withContinue",
    "with-remaining-count": "withRemainingCount",
    "inject-events": "injectEvents",
    "forward": None,
    "limit": None,  # The parameter of this name is the size of a page.
    "offset": None,
}
_RAW_SQL = ("whereSQL", "whereSQLStatement", "whereSQLParam", "whereSQLJSONParams")
_SORT_COLUMNS: tuple[SortColumn, ...] = ("cluster", "namespace", "name", "created_at", "resource_version")
_SORT_KEY = re.compile(r"(\w+?)(?:(?:_| +)(asc|desc))?")
_TIME = re.compile(r"\d{4}-\d\d-\d\d([T ]\d\d:\d\d:\d\d(\.\d+)?(Z|[+ -]\d\d:\d\d)?)?", re.ASCII)

Choice = tuple[Operator, tuple[str, ...]]


@dataclass(frozen=True, kw_only=True)
class OwnerOptions:
    uid: str
    name: str
    group_resource: str
    seniority: int


@dataclass(frozen=True, kw_only=True)
class Options:
    clusters: list[Choice]
    namespaces: tuple[FieldTest, ...]
    labels: tuple[LabelTest, ...]
    fields: tuple[FieldTest, ...]
    name_parts: tuple[str, ...]
    excluded_name_parts: tuple[str, ...]
    since: int | None
    before: int | None
    owner: OwnerOptions | None
    order: tuple[SortKey, ...]
    page_size: int | None
    total: int | None
    offset: int
    token: str
    with_continue: bool | None
    with_remaining_count: bool
    only_metadata: bool


def parse_options(parameters: Mapping[str, str]) -> Options:
    labels = parse_labels(parameters.get("labelSelector", ""))
    given = _Given(parameters, [test for test in labels if is_search_label(test.key)])
    _refuse_unsupported(parameters, given)
    since, before = given.time("since"), given.time("before")
    if since is not None and before is not None and since > before:
        raise BadRequest("since is later than before")
    fuzzy = given.choices(FUZZY_NAME_LABEL)
    names = [FieldTest(NAME, *choice) for choice in given.choices("names")]
    return Options(
        clusters=given.choices("clusters"),
        namespaces=tuple(FieldTest(NAMESPACE, *choice) for choice in given.choices("namespaces")),
        labels=tuple(test for test in labels if not is_search_label(test.key)),
        fields=(*names, *parse_fields(parameters.get("fieldSelector", ""))),
        name_parts=tuple(part for how, parts in fuzzy if how is Operator.IN for part in parts),
        excluded_name_parts=tuple(part for how, parts in fuzzy if how is Operator.NOT_IN for part in parts),
        since=None if since is None else math.ceil(since),
        before=None if before is None else math.ceil(before),
        owner=_owner(given),
        order=tuple(map(_sort_key, given.values("orderby"))),
        page_size=number("limit", parameters.get("limit", "")) or None,
        total=number("limit", given.one("limit")) or None,
        offset=number("offset", given.one("offset")),
        token=parameters.get("continue", ""),
        with_continue=given.flag("with-continue"),
        with_remaining_count=bool(given.flag("with-remaining-count")),
        only_metadata=bool(flag("onlyMetadata", parameters.get("onlyMetadata", ""))),
    )


def flag(name: str, text: str) -> bool | None:
    if text and text.lower() not in ("true", "1", "false", "0"):
        raise BadRequest(f"{name} must be true or false, not {quoted(text)}")
    return text.lower() in ("true", "1") if text else None


def number(name: str, text: str, most: int = MAX_NUMBER) -> int:
    if not re.fullmatch("[0-9]{0,19}", text) or int(text or 0) > most:
        raise BadRequest(f"{name} must be a whole number from 0 to {most}, not {quoted(text)}")
    return int(text or 0)


class _Given:
    """What was said for each search label, by its short name. A parameter replaces its label."""

    def __init__(self, parameters: Mapping[str, str], labels: list[LabelTest]) -> None:
        self._said: dict[str, list[Choice]] = defaultdict(list)
        for key, operator, values in labels:
            name = key.removeprefix(_PREFIX)
            if name not in _PARAMETER_OF_LABEL and key != FUZZY_NAME_LABEL:
                known = ", ".join(_PARAMETER_OF_LABEL)
                raise BadRequest(
                    f"{key} is not a search label; there are {FUZZY_NAME_LABEL} and {_PREFIX}: {known}"
                )
            if operator not in (Operator.IN, Operator.NOT_IN) or "" in values:
                raise BadRequest(f"the search label {key} needs =, !=, in or notin, and a value")
            self._said[name].append((operator, values))
        for name, parameter in _PARAMETER_OF_LABEL.items():
            if parameter and (text := parameters.get(parameter)):
                values = tuple(value.strip() for value in text.split(","))
                if "" in values or len(values) > MAX_VALUES:
                    raise BadRequest(f"{parameter} has an empty value, or over {MAX_VALUES}: {quoted(text)}")
                self._said[name] = [(Operator.IN, values)]

    def choices(self, name: str) -> list[Choice]:
        return self._said.get(name, [])

    def values(self, name: str) -> list[str]:
        if any(operator is not Operator.IN for operator, _ in self.choices(name)):
            raise BadRequest(f"the search label {_PREFIX}{name} cannot be used with != or notin")
        return [value for _, values in self.choices(name) for value in values]

    def one(self, name: str) -> str:
        if len(values := self.values(name)) > 1:
            raise BadRequest(f"{name} takes one value, not {quoted(','.join(values))}")
        return values[0] if values else ""

    def flag(self, name: str) -> bool | None:
        return flag(name, self.one(name))

    def time(self, name: str) -> float | None:
        if not (text := self.one(name)):
            return None
        if re.fullmatch("[0-9]{10}|[0-9]{13}", text):
            return int(text) / (1 if len(text) == 10 else 1000)
        try:
            if _TIME.fullmatch(text):
                # The + of an offset arrives as a space unless it was escaped.
                moment = datetime.fromisoformat(text[:19] + text[19:].replace(" ", "+"))
                return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
        except ValueError:
            pass
        raise BadRequest(
            f"{name} must be RFC 3339, YYYY-MM-DD, YYYY-MM-DD HH:MM:SS or Unix time of 10 or 13 digits, "
            f"not {quoted(text)}"
        )


def _refuse_unsupported(parameters: Mapping[str, str], given: _Given) -> None:
    for name in _RAW_SQL:
        if name in parameters:
            raise BadRequest(f"raw SQL ({name}) is not supported; use a fieldSelector")
    if given.flag("inject-events"):
        raise BadRequest("event injection (inject-events) is not supported; search the events themselves")
    if given.flag("forward"):
        raise forwarding_refusal()
    if parameters.get("resourceVersionMatch") == "Exact":
        raise BadRequest("resourceVersionMatch=Exact is not supported: a list shows only the present")


def forwarding_refusal() -> BadRequest:
    return BadRequest("forwarding to a member cluster (forward) is not supported")


def _owner(given: _Given) -> OwnerOptions | None:
    uid, name, group_resource = given.one("owner-uid"), given.one("owner-name"), given.one("owner-gr")
    seniority = number("owner-seniority", given.one("owner-seniority"), MAX_SENIORITY)
    if uid or name:
        return OwnerOptions(uid=uid, name=name, group_resource=group_resource, seniority=seniority)
    if group_resource or seniority:
        raise BadRequest("owner-gr and owner-seniority need owner-name or owner-uid")
    return None


def _sort_key(text: str) -> SortKey:
    parsed = _SORT_KEY.fullmatch(text.lower())
    for column in _SORT_COLUMNS:
        if parsed and parsed[1] == column:
            return SortKey(column, descending=parsed[2] == "desc")
    raise BadRequest(f"cannot order by {quoted(text)}; the sort keys are {', '.join(_SORT_COLUMNS)}")
