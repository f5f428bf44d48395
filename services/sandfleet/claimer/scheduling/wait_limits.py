"""How many claims may wait on one claimer."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from sandfleet.messages.errors import Code, SandfleetError
from sandfleet.runtime.signals import Signal


class WaitLimits:
    """Bounds the claims that wait, by number and by size, in all and for each owner.

    An owner may take its share of what the others leave, so there is some left for the next.
    """

    def __init__(self, max_claims: int, max_bytes: int, owner_share: float) -> None:
        self._max_claims = max_claims
        self._max_bytes = max_bytes
        self._owner_share = owner_share
        self._claims_of: Counter[str] = Counter()
        self._bytes_of: Counter[str] = Counter()
        self._bytes = 0
        self.claims = 0
        self.slot_taken: Signal[[]] = Signal()

    @contextmanager
    def slot(self, owner: str, size: int) -> Iterator[None]:
        if self.claims >= self._max_claims or self._bytes >= self._max_bytes:
            raise SandfleetError(Code.OVERLOADED, f"{self.claims} claims are waiting already")
        claims, size_so_far = self._claims_of[owner], self._bytes_of[owner]
        if (
            claims >= (self._max_claims - self.claims + claims) * self._owner_share
            or size_so_far >= (self._max_bytes - self._bytes + size_so_far) * self._owner_share
        ):
            raise SandfleetError(Code.OVERLOADED, f"{claims} claims of {owner} are waiting already")
        self._count(owner, 1, size)
        self.slot_taken.emit()
        try:
            yield
        finally:
            self._count(owner, -1, -size)

    def _count(self, owner: str, claims: int, size: int) -> None:
        self.claims += claims
        self._bytes += size
        self._claims_of[owner] += claims
        self._bytes_of[owner] += size
        if not self._claims_of[owner]:
            del self._claims_of[owner], self._bytes_of[owner]
