"""The serving certificate, which may be renewed while the service runs."""

import asyncio
import ssl
from pathlib import Path
from typing import NoReturn

import structlog

from sandfleet.runtime.telemetry.health import StartError

CHECK_SECONDS = 1

log = structlog.get_logger()


class Certificate:
    def __init__(self, cert_file: str, key_file: str) -> None:
        self._files = (cert_file, key_file)
        try:
            self._seen = self._contents()
            self.context = self._newest = self._load()
        except OSError as error:
            raise StartError(self._problem(error)) from None
        self.context.sni_callback = self._use_newest

    async def follow(self) -> NoReturn:
        """A pair that does not load, such as one that is half replaced, leaves the last good one in use."""
        reported = ""
        while True:
            await asyncio.sleep(CHECK_SECONDS)
            try:
                if (contents := self._contents()) != self._seen:
                    self._newest, self._seen, reported = self._load(), contents, ""
                    log.info("loaded a new certificate")
            except OSError as error:
                if (problem := self._problem(error)) != reported:
                    log.warning("keeping the old certificate", error=problem)
                reported = problem

    def _use_newest(self, connection: ssl.SSLSocket | ssl.SSLObject, *_: object) -> None:
        connection.context = self._newest

    def _contents(self) -> list[bytes]:
        return [Path(file).read_bytes() for file in self._files]

    def _load(self) -> ssl.SSLContext:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        # With no password at all, OpenSSL would ask the terminal for that of an encrypted key.
        context.load_cert_chain(*self._files, password=b"")
        return context

    def _problem(self, error: OSError) -> str:
        return f"cannot load the certificate {self._files[0]} with the key {self._files[1]}: {error}"
