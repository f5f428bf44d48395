"""A size and the reason for it."""

from enum import StrEnum
from typing import NamedTuple


class Reason(StrEnum):
    DEMAND = "Demand"
    IDLE = "Idle"
    CRON = "Cron"
    CAPACITY = "Capacity"
    TOO_FEW = "TooFewReplicas"
    TOO_MANY = "TooManyReplicas"
    BUDGET = "OwnerBudget"


class Decision(NamedTuple):
    size: int
    reason: Reason
    why: str

    def within(self, least: int, most: int) -> "Decision":
        if self.size < least:
            return Decision(least, Reason.TOO_FEW, f"minReplicas is {least}")
        if self.size > most:
            return Decision(most, Reason.TOO_MANY, f"maxReplicas is {most}")
        return self
