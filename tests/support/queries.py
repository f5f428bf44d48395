"""The PromQL of the dashboard and the alert rules, and whether a query fits the series that exist."""

import json
import re
from pathlib import Path
from typing import NamedTuple

import yaml

FILES = Path(__file__).parents[2] / "deploy" / "chart" / "files"
ALERTS = FILES / "alerts.yaml"
# Prometheus adds these to each series, and makes `up` itself.
TARGET_LABELS = {"job", "instance"}

_TOKEN = re.compile(r"\{[^}]*\}|\[[^]]*\]|[\w.]+|[=!<>]=|\S")
_MATCHER = re.compile(r'(\w+)(=~|!~|!=|=)"([^"]*)"')
_AGGREGATIONS = {"sum", "min", "max", "count", "group"}
_OPERATORS = {"and", "unless", "or", "+", "-", "*", "/", "==", "<", ">"}


class Query(NamedTuple):
    place: str
    expression: str
    shown: set
    """The labels that its legend or its annotations use."""


def alert_rules():
    return [rule for group in yaml.safe_load(ALERTS.read_text())["groups"] for rule in group["rules"]]


def alert_queries():
    return [
        Query(rule["alert"], rule["expr"], set(re.findall(r"\$labels\.(\w+)", str(rule["annotations"]))))
        for rule in alert_rules()
    ]


def dashboard_queries():
    dashboard = json.loads((FILES / "dashboard.json").read_text())
    queries = [
        Query(panel["title"], target["expr"], set(re.findall(r"{{(\w+)}}", target.get("legendFormat", ""))))
        for panel in dashboard["panels"]
        for inner in (panel, *panel.get("panels", ()))
        for target in inner.get("targets", ())
    ]
    for variable in dashboard["templating"]["list"]:
        if variable["type"] == "query":
            metric, label = re.fullmatch(r"label_values\((.*), (\w+)\)", variable["query"]).groups()
            queries.append(Query(f"${variable['name']}", metric, {label}))
    return queries


def misfits(query, exported):
    """`exported` has the values of each label of each metric."""
    reader = _Reader(query.expression, {**exported, "up": {}})
    labels = reader.expression()
    assert not reader.tokens, f"{query.place}: cannot read on from {reader.tokens[:3]}"
    reader.require(query.shown, labels)
    return [f"{query.place}: {problem}" for problem in reader.problems]


class _Reader:
    """Follows which labels each part of a query yields. It knows only the PromQL that our files use."""

    def __init__(self, expression, exported):
        self.tokens = _TOKEN.findall(expression)
        self.problems = []
        self._exported = exported

    def require(self, wanted, labels):
        self.problems += [f"no label {label}" for label in sorted(wanted - labels)]

    def expression(self):
        """The result's labels, or None for a number."""
        labels = self._operand()
        while self.tokens and self.tokens[0] in _OPERATORS:
            operator = self.tokens.pop(0)
            on, copied = self._names_after("on"), self._names_after("group_left")
            right = self._operand()
            if labels is None or right is None:
                labels = right if labels is None else labels
            elif on is not None:
                self.require(on, labels & right)
                self.require(copied or set(), right)
                labels = labels | (copied or set())
            elif labels != right:
                self.problems.append(f"the sides of {operator} differ in {sorted(labels ^ right)}")
        return labels

    def _operand(self):
        token = self.tokens.pop(0)
        if token[0].isdigit():
            return None
        if token == "(":
            return self._arguments()
        by = self._names_after("by")
        if not self._take("("):
            return self._selector(token)
        labels = self._arguments() or set()
        if token in _AGGREGATIONS:
            self.require(by or set(), labels)
            return by or set()
        if token == "histogram_quantile":
            self.require({"le"}, labels)
            return labels - {"le"}
        return labels

    def _arguments(self):
        """The labels of the last."""
        labels = self.expression()
        while self._take(","):
            labels = self.expression()
        assert self._take(")"), self.tokens
        return labels

    def _selector(self, metric):
        if metric not in self._exported:
            self.problems.append(f"no metric {metric}")
        values = self._exported.get(metric, {})
        while self.tokens and self.tokens[0][0] in "{[":
            for label, operator, text in _MATCHER.findall(self.tokens.pop(0)):
                self.require({label}, set(values))
                fixed = [] if "$" in text else text.split("|") if "~" in operator else [text]
                self.problems += [
                    f"no {label}={v} in {metric}" for v in fixed if v not in values.get(label, ())
                ]
        return TARGET_LABELS | set(values)

    def _names_after(self, keyword):
        if not self._take(keyword):
            return None
        end = self.tokens.index(")")
        names, self.tokens = set(self.tokens[1:end]) - {","}, self.tokens[end + 1 :]
        return names

    def _take(self, token):
        return self.tokens[:1] == [token] and self.tokens.pop(0)
