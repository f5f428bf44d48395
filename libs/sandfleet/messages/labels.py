"""Kubernetes' rules for labels, annotations and label selectors."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

RESERVED_DOMAINS = ("agents.kruise.io", "sandfleet.io")

_NAME = re.compile(r"[A-Za-z0-9]([A-Za-z0-9_.-]{0,61}[A-Za-z0-9])?")
_NAME_RULE = "1-63 of A-Z, a-z, 0-9, _, . and -, with a letter or digit at each end"
_SUBDOMAIN = re.compile(r"[a-z0-9]([a-z0-9-]*[a-z0-9])?(\.[a-z0-9]([a-z0-9-]*[a-z0-9])?)*")
_TERM = re.compile(
    r"""\s*(?:
        !\s*(?P<absent>[^\s!=(),]+)
      | (?P<key>[^\s!=(),]+)
        (?: \s*(?P<sign>==|=|!=)\s*(?P<value>[^\s!=(),]*)
          | \s+(?P<word>in|notin)\s*\((?P<values>[^()]*)\) )?
    )\s*(?P<end>,|\Z)""",
    re.VERBOSE,
)


def quoted(text: str, limit: int = 80) -> str:
    """Outside text, made safe and short for an error message."""
    return repr(text) if len(text) <= limit else f"{text[:limit]!r}..."


def is_subdomain(text: str) -> bool:
    return len(text) <= 253 and _SUBDOMAIN.fullmatch(text) is not None


def is_dns_label(text: str) -> bool:
    """Whether this may be the name of a namespace or of a volume."""
    return len(text) <= 63 and "." not in text and is_subdomain(text)


def is_reserved(key: str) -> bool:
    prefix = key.rpartition("/")[0].lower()
    return any(prefix == domain or prefix.endswith(f".{domain}") for domain in RESERVED_DOMAINS)


def without_reserved(entries: Mapping[str, str]) -> dict[str, str]:
    return {key: value for key, value in entries.items() if not is_reserved(key)}


def is_key(text: str) -> bool:
    prefix, slash, name = text.rpartition("/")
    return _NAME.fullmatch(name) is not None and (not slash or is_subdomain(prefix))


def is_value(text: str) -> bool:
    return not text or _NAME.fullmatch(text) is not None


def check_key(key: str) -> None:
    prefix, slash, name = key.rpartition("/")
    if slash and not is_subdomain(prefix):
        raise ValueError(f"key {quoted(key)}: the part before / must be a lower-case DNS name")
    if not _NAME.fullmatch(name):
        raise ValueError(f"key {quoted(key)} must be {_NAME_RULE}")


def check_value(key: str, value: str) -> None:
    if not is_value(value):
        raise ValueError(f"value {quoted(value)} of {quoted(key)} must be empty or {_NAME_RULE}")


@dataclass(frozen=True)
class Term:
    """One test of a label, such as `a in (b,c)` or `!a`."""

    key: str
    values: frozenset[str] | None  # None asks only whether the key is there
    negated: bool

    def matches(self, labels: Mapping[str, str]) -> bool:
        found = self.key in labels and (self.values is None or labels[self.key] in self.values)
        return found != self.negated

    def __str__(self) -> str:
        if self.values is None:
            return f"!{self.key}" if self.negated else self.key
        return f"{self.key} {'notin' if self.negated else 'in'} ({','.join(sorted(self.values))})"


@dataclass(frozen=True)
class Selector:
    """A label selector, which matches if all of its terms do."""

    terms: tuple[Term, ...]

    @classmethod
    def parse(cls, text: str) -> "Selector":
        """Read kubectl's syntax: `a=b`, `a!=b`, `a in (b,c)`, `a notin (b)`, `a` and `!a`, comma-joined."""
        terms = []
        position, more = 0, bool(text.strip())
        while more:
            found = _TERM.match(text, position)
            if not found:
                rest = quoted(text[position:])
                raise ValueError(f"cannot read {rest}: expected a=b, a!=b, a in (b,c), a notin (b), a or !a")
            terms.append(_term(found))
            position, more = found.end(), bool(found["end"])
        return cls(tuple(terms))

    @classmethod
    def of(cls, selector: Mapping[str, Any]) -> "Selector":
        """Read a Kubernetes object's `matchLabels` and `matchExpressions`, which must be valid."""
        terms = [
            Term(key, frozenset([value]), False) for key, value in selector.get("matchLabels", {}).items()
        ]
        for each in selector.get("matchExpressions", ()):
            values = frozenset(each.get("values") or ()) or None
            terms.append(Term(each["key"], values, each["operator"] in ("NotIn", "DoesNotExist")))
        return cls(tuple(terms))

    def matches(self, labels: Mapping[str, str]) -> bool:
        return all(term.matches(labels) for term in self.terms)

    def __str__(self) -> str:
        return ",".join(map(str, self.terms))


def _term(found: re.Match[str]) -> Term:
    key = found["absent"] or found["key"]
    check_key(key)
    if not found["sign"] and not found["word"]:
        return Term(key, None, negated=bool(found["absent"]))
    values = [found["value"]] if found["sign"] else [value.strip() for value in found["values"].split(",")]
    for value in values:
        check_value(key, value)
    return Term(key, frozenset(values), negated=found["sign"] == "!=" or found["word"] == "notin")
