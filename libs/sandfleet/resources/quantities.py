"""Kubernetes' quantities, such as 500m and 2Gi, as whole thousandths."""

import math
from decimal import Decimal

from kubernetes.utils import parse_quantity

# Where Kubernetes caps them. Without a cap, 1e999999 would be worked out digit by digit.
MAX_QUANTITY = Decimal(2**63 - 1)


def thousandths(quantity: str) -> int:
    """Rounded up, as the scheduler does. Raises ValueError for what is not a quantity."""
    try:
        amount: Decimal = parse_quantity(quantity)
        return math.ceil(max(-MAX_QUANTITY, min(amount, MAX_QUANTITY)) * 1000)
    except ArithmeticError:
        raise ValueError(f"{quantity!r} is not a quantity") from None


def quantity(amount: int) -> str:
    return f"{amount}m" if amount % 1000 else str(amount // 1000)
