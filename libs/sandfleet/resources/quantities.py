"""Kubernetes' quantities, such as 500m and 2Gi, as whole thousandths."""

import math
import re
from fractions import Fraction

_QUANTITY = re.compile(r"([+-]?[0-9.]+(?:[eE][+-]?[0-9]{1,2})?)([numkMGTPE]|[KMGTPE]i)?")
_FACTORS = {
    **{unit: Fraction(1000) ** power for power, unit in enumerate("num kMGTPE", -3)},
    **{f"{unit}i": Fraction(1024) ** power for power, unit in enumerate("KMGTPE", 1)},
}


def thousandths(quantity: str) -> int:
    """Rounded up, as the scheduler does."""
    if not (found := _QUANTITY.fullmatch(quantity)):
        raise ValueError(f"{quantity!r} is not a quantity")
    return math.ceil(Fraction(found[1]) * _FACTORS[found[2] or " "] * 1000)


def quantity(amount: int) -> str:
    return f"{amount}m" if amount % 1000 else str(amount // 1000)
