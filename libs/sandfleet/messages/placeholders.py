"""The text that stands for a secret in a header's value."""

import re
from collections.abc import Mapping

from sandfleet.messages.errors import Code, SandfleetError
from sandfleet.messages.network import NetworkRules

NAMED = "e2b.secrets."
SEALED = "sandfleet.sealed."
PLACEHOLDER = re.compile(r"\$\{((?:e2b\.secrets|sandfleet\.sealed)\.[A-Za-z0-9_.-]+)\}")
_ATTEMPT = re.compile(r"\$\{\s*(?:e2b|sandfleet)\.", re.IGNORECASE)


def placeholder(reference: str) -> str:
    return f"${{{reference}}}"


def is_literal(value: str) -> bool:
    """Whether a header's value has no placeholder, and so may be a key itself."""
    return bool(value) and not _ATTEMPT.search(value)


def literals_in(rules: NetworkRules | None) -> list[str]:
    values = (value for _, _, value in rules.headers()) if rules else ()
    return list(dict.fromkeys(filter(is_literal, values)))


def with_values(rules: NetworkRules, replacements: Mapping[str, str]) -> NetworkRules:
    """A copy in which each header's value is exchanged for its replacement, if it has one."""
    copy = rules.model_copy(deep=True)
    for host_rules in (copy.rules or {}).values():
        for rule in host_rules:
            headers = rule.transform.headers
            headers.update({name: replacements.get(value, value) for name, value in headers.items()})
    return copy


def check_placeholders(rules: NetworkRules | None) -> None:
    """Raises `invalid` for a value that must not be stored, or that has a broken placeholder."""
    for host, name, value in rules.headers() if rules else ():
        rest = PLACEHOLDER.sub(" ", value)
        if is_literal(value):
            problem = (
                "has no placeholder, so it would be stored in the clear. Store it with `sandfleet secrets "
                "create NAME` and write ${e2b.secrets.NAME}, or have the verb seal make a placeholder of it"
            )
        elif "${e2b.identity." in rest:
            problem = "has an identity token, which is not supported"
        elif _ATTEMPT.search(rest):
            problem = "has a malformed placeholder. Write ${e2b.secrets.NAME}"
        else:
            continue
        raise SandfleetError(Code.INVALID, f"network.rules: the header {name} for {host} {problem}")
