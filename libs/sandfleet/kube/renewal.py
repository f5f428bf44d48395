"""Keeps credentials current: ahead of their expiry, and at once when the API server refuses them."""

import asyncio
import dataclasses
import math
import time

from sandfleet.kube.credentials import Credentials, load_credentials
from sandfleet.kube.errors import CredentialsError

PAUSE_SECONDS = 2
# A call then goes on with what there is. The renewal does not stop.
WAIT_SECONDS = 10


class Renewal:
    def __init__(self, credentials: Credentials, source: tuple[str | None, str | None] | None) -> None:
        """`source` is the kubeconfig and context from which they are renewed, if any."""
        self.credentials = credentials
        self.problem: str | None = None
        """Why the last renewal failed."""
        self._source = source
        self._renewing: asyncio.Task[None] | None = None
        self._ended_at = -math.inf

    async def current(self) -> Credentials:
        """Waits only for those that have expired, so a slow plugin holds up no call before then."""
        if time.monotonic() >= self.credentials.renew_at:
            self._start()
            if time.monotonic() >= self.credentials.expires_at:
                await self._wait()
        return self.credentials

    async def replace(self, refused: Credentials) -> bool:
        """Whether there are others to try now."""
        if self.credentials is refused:
            self._start()
            await self._wait()
        return (self.credentials.authorization, self.credentials.tls) != (refused.authorization, refused.tls)

    async def close(self) -> None:
        self._source = None
        if self._renewing:
            self._renewing.cancel()
            await self._wait()

    def _start(self) -> None:
        if self._source and not self._renewing and time.monotonic() - self._ended_at >= PAUSE_SECONDS:
            self._renewing = asyncio.create_task(self._renew(*self._source))

    async def _wait(self) -> None:
        if self._renewing:
            await asyncio.wait([self._renewing], timeout=WAIT_SECONDS)

    async def _renew(self, kubeconfig: str | None, context: str | None) -> None:
        old = self.credentials
        try:
            # The same context, or a `kubectl config use-context` would send another cluster's token here.
            new = await load_credentials(kubeconfig, context or old.context)
            self.credentials = dataclasses.replace(new, server=old.server, proxy=old.proxy)
            self.problem = None
        except CredentialsError as error:
            self.problem = str(error)
        finally:
            self._renewing, self._ended_at = None, time.monotonic()
