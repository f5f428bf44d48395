"""NATS reports a denied publish or subscription apart from the call, which would otherwise time out."""

import asyncio
import contextlib
import re
from collections.abc import AsyncIterator, Callable

from sandfleet.bus.errors import Denied

# nats-py has lowered its case.
_VIOLATION = re.compile(r'permissions violation for (publish|subscription) to "(.*?)"')


class Denials:
    """Matches the server's permission errors with the calls that wait."""

    def __init__(self) -> None:
        self.inbox_prefix = "_INBOX"
        self._has_no_inbox = False
        self._waiting: dict[tuple[str, str], set[asyncio.Timeout]] = {}

    def forget(self) -> None:
        """A new connection subscribes afresh."""
        self._has_no_inbox = False

    def check_inbox(self) -> None:
        """Raises `Denied` if no reply could arrive."""
        if self._has_no_inbox:
            raise self._denied("publish", "")

    def note(self, error: Exception) -> Callable[[str], Denied | None]:
        """Returns a function that says whether this denies a request to a subject."""
        if not (found := _VIOLATION.search(str(error))):
            return lambda _: None
        action, subject = found.groups()
        struck = [(action, subject)]
        # The one subscription that takes the replies to all requests.
        if action == "subscription" and re.fullmatch(
            rf"{re.escape(self.inbox_prefix.lower())}\.\w+\.\*", subject
        ):
            self._has_no_inbox = True
            struck = [key for key in self._waiting if key[0] == "publish"]
        for key in struck:
            for waiter in self._waiting.get(key, ()):
                if not waiter.expired():
                    waiter.reschedule(0)

        def denial_of(requested: str) -> Denied | None:
            is_struck = self._has_no_inbox or ("publish", requested.lower()) == (action, subject)
            return self._denied("publish", requested) if is_struck else None

        return denial_of

    @contextlib.asynccontextmanager
    async def raised(self, action: str, subject: str) -> AsyncIterator[None]:
        """Interrupts its body with `Denied` if NATS denies the `publish` or the `subscription`."""
        if action == "publish":
            self.check_inbox()
        key, interruption = (action, subject.lower()), asyncio.timeout(None)
        try:
            async with interruption:
                self._waiting.setdefault(key, set()).add(interruption)
                try:
                    yield
                finally:
                    self._waiting[key].discard(interruption)
                    if not self._waiting[key]:
                        del self._waiting[key]
        except TimeoutError:
            if interruption.expired():
                raise self._denied(action, subject) from None
            raise

    def _denied(self, action: str, subject: str) -> Denied:
        if self._has_no_inbox and action == "publish":
            action, subject = "subscription", f"{self.inbox_prefix}.>"
        verb = "publish" if action == "publish" else "subscribe"
        return Denied(f"NATS denied this user the right to {verb} to {subject}")
