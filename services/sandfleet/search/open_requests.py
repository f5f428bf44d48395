"""The limits on requests that are in progress."""

import contextlib
from collections import Counter
from collections.abc import Iterator

from sandfleet.search.status import Refusal, quoted


class OpenRequests:
    """Those of one kind, on one replica."""

    def __init__(self, kind: str, most: int, *, for_each_user: int) -> None:
        self._kind = kind
        self._most = most
        self._for_each_user = for_each_user
        self._by_user: Counter[str] = Counter()

    def count(self) -> int:
        return self._by_user.total()

    @contextlib.contextmanager
    def one(self, user: str) -> Iterator[None]:
        if self.count() >= self._most:
            raise Refusal(429, f"this replica of search has {self._most} {self._kind} in progress")
        if self._by_user[user] >= self._for_each_user:
            held = f"{self._for_each_user} {self._kind}"
            raise Refusal(429, f"user {quoted(user)} has {held} in progress, which is the most for one user")
        self._by_user[user] += 1
        try:
            yield
        finally:
            self._by_user[user] -= 1
            if not self._by_user[user]:
                del self._by_user[user]
