"""The connector's certificate and key, and the hub's certificates, as its folder has them now."""

import ssl
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

import structlog

from sandfleet.link.tls import link_context
from sandfleet.resources.fleet.connector import (
    CERTIFICATE_KEY,
    PRIVATE_KEY_KEY,
    TRUSTED_KEY,
    certificates_in,
    fingerprint,
)
from sandfleet.runtime.http.tls import keep_reloading
from sandfleet.runtime.telemetry.health import StartError

RELOAD_SECONDS = 1

log = structlog.get_logger()


class LinkCredentials:
    """Raises `StartError` if the folder cannot be used at first. Later, the last good files stay in use."""

    context: ssl.SSLContext
    own: str
    """The fingerprint of the connector's certificate."""
    trusted: frozenset[str]
    """Those of the hub's."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._files: list[str] = []
        self._load()

    async def follow(self, changed: Callable[[], object]) -> NoReturn:
        def reload() -> None:
            if self._load():
                log.info("loaded new credentials", certificate=self.own)
                changed()

        await keep_reloading(
            reload, RELOAD_SECONDS, raises=StartError, warning="keeping the former credentials"
        )

    def _load(self) -> bool:
        try:
            names = CERTIFICATE_KEY, PRIVATE_KEY_KEY, TRUSTED_KEY
            files = [(self._directory / name).read_text(errors="replace") for name in names]
        except OSError as error:
            raise StartError(f"cannot read {error.filename}: {error.strerror}") from None
        if files == self._files:
            return False
        certificate, key, trusted = files[0], files[1], certificates_in(files[2])
        if not trusted:
            raise StartError(f"{self._directory / TRUSTED_KEY} holds no certificate in PEM")
        try:
            context, own = (
                link_context(certificate, key, trusted, server_side=False),
                fingerprint(certificate),
            )
        except (ssl.SSLError, ValueError):
            pair = f"{CERTIFICATE_KEY} and {PRIVATE_KEY_KEY} in {self._directory}"
            raise StartError(f"{pair} must be PEM, unencrypted, and belong together") from None
        self.context, self.own, self.trusted = context, own, frozenset(map(fingerprint, trusted))
        self._files = files
        return True
