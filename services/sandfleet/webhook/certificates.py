"""A replica's serving certificate. Its key is made here, and never leaves the process."""

import asyncio
import ssl
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import NoReturn

import structlog

from sandfleet.kube import KubeError, NotFound, clock
from sandfleet.kube.tls import load_pair
from sandfleet.resources.certificates import self_signed
from sandfleet.runtime.telemetry.readiness import Gate
from sandfleet.webhook.configuration import Configuration

CHECK_SECONDS = 5
RETRY_SECONDS = 0.5
# How long a certificate is listed before it is used, so that every API server has heard of it.
NOTICE_SECONDS = 60
FIRST_NOTICE_SECONDS = 1
# How long it stays valid after its successor is due.
RESERVE_SECONDS = 8 * 3600

log = structlog.get_logger()


@dataclass(frozen=True)
class _Identity:
    certificate: str
    key: str
    made_at: float


class Certificates:
    """Each is listed in the configuration before it is used, and stays there until it has expired."""

    def __init__(self, configuration: Configuration, use_seconds: float, gate: Gate) -> None:
        self._configuration = configuration
        self._use_seconds = use_seconds
        self._gate = gate
        self._current: _Identity | None = None
        self.context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)

    async def keep(self) -> NoReturn:
        reported = ""
        while True:
            try:
                await self._renew_if_due()
            except KubeError as error:
                # An API server that is away has not stopped trusting us.
                if not self._is_serving() or isinstance(error, NotFound):
                    self._gate.close(error)
                if str(error) != reported:
                    log.warning("cannot keep the certificate listed", error=(reported := str(error)))
                await asyncio.sleep(RETRY_SECONDS)
            else:
                reported = ""
                self._gate.open()
                await asyncio.sleep(min(CHECK_SECONDS, self._use_seconds / 2))

    def _is_serving(self) -> bool:
        return bool(self._current) and self._age() < self._use_seconds + RESERVE_SECONDS

    def _age(self) -> float:
        assert self._current
        return clock.now() - self._current.made_at

    async def _renew_if_due(self) -> None:
        in_use = [self._current.certificate] if self._current else []
        if in_use and abs(self._age()) < self._use_seconds:
            return await self._configuration.trust(in_use)
        new = self._new_identity()
        notice = min(NOTICE_SECONDS, self._use_seconds / 2) if self._is_serving() else FIRST_NOTICE_SECONDS
        await self._configuration.trust([*in_use, new.certificate])
        await asyncio.sleep(notice)
        await self._configuration.trust([*in_use, new.certificate])
        load_pair(self.context, f"{new.certificate}\n{new.key}".encode())
        self._current = new
        log.info("serving a new certificate")
        return None

    def _new_identity(self) -> _Identity:
        now, lifetime = clock.now(), timedelta(seconds=self._use_seconds + RESERVE_SECONDS)
        hosts, start = [self._configuration.host], datetime.fromtimestamp(now, UTC)
        return _Identity(*self_signed("sandfleet-webhook", hosts, now=start, lifetime=lifetime), now)
