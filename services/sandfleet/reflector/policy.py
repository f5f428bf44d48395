"""Which objects of a kind are reflected, by their annotations. Pure."""

from collections.abc import Mapping
from enum import StrEnum

SKIP_ANNOTATION = "liqo.io/skip-reflection"
ALLOW_ANNOTATION = "liqo.io/allow-reflection"


class Policy(StrEnum):
    DENY_LIST = "DenyList"
    ALLOW_LIST = "AllowList"

    @classmethod
    def _missing_(cls, value: object) -> "Policy | None":
        typed = "".join(filter(str.isalpha, str(value))).lower()
        return next((policy for policy in cls if policy.lower() == typed), None)

    def exclusion(self, annotations: Mapping[str, str]) -> str | None:
        if self is Policy.DENY_LIST:
            return f"is annotated {SKIP_ANNOTATION}" if is_set(annotations, SKIP_ANNOTATION) else None
        return None if is_set(annotations, ALLOW_ANNOTATION) else f"is not annotated {ALLOW_ANNOTATION}"


def is_set(annotations: Mapping[str, str], key: str) -> bool:
    return annotations.get(key, "false").lower() != "false"
