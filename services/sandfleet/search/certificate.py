"""The serving certificate, which may be renewed while the service runs."""

import ssl
from pathlib import Path
from typing import NoReturn

import structlog

from sandfleet.runtime.http.tls import ReplaceableTls, keep_reloading
from sandfleet.runtime.telemetry.health import StartError

RELOAD_SECONDS = 1

log = structlog.get_logger()


class Certificate:
    """Raises `StartError` if the files cannot be used at first. Later, the last good pair stays in use."""

    def __init__(self, cert_file: str, key_file: str) -> None:
        self._files = (cert_file, key_file)
        self._loaded: list[bytes] = []
        self.context = ReplaceableTls(ssl.PROTOCOL_TLS_SERVER)
        self._load()

    async def follow(self) -> NoReturn:
        def reload() -> None:
            if self._load():
                log.info("loaded a new certificate")

        await keep_reloading(reload, RELOAD_SECONDS, raises=StartError, warning="keeping the old certificate")

    def _load(self) -> bool:
        try:
            contents = [Path(file).read_bytes() for file in self._files]
            if contents == self._loaded:
                return False
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            # With no password at all, OpenSSL would ask the terminal for that of an encrypted key.
            context.load_cert_chain(*self._files, password=b"")
        except OSError as error:
            certificate, key = self._files
            raise StartError(
                f"cannot load the certificate {certificate} with the key {key}: {error}"
            ) from None
        self.context.newest, self._loaded = context, contents
        return True
