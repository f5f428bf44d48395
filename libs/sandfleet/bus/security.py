"""The files with which a connection to NATS is encrypted and signed in."""

import contextlib
import os
import re
import ssl
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from nats.aio.client import RawCredentials

from sandfleet.bus.errors import BusError

MAX_CREDENTIALS_BYTES = 1 << 20
_JWT = re.compile(r"BEGIN NATS USER JWT-+\s+([\w.-]+)")
_SEED = re.compile(r"\bSU[A-Z2-7]{56}\b")
CA_DATA_VARIABLE = "SANDFLEET_NATS_CA_DATA"
# Ours, and then that of the `nats` command.
_VARIABLES = {
    "ca_file": ("SANDFLEET_NATS_CA_FILE", "NATS_CA"),
    "ca_data": (CA_DATA_VARIABLE, CA_DATA_VARIABLE),
    "cert_file": ("SANDFLEET_NATS_CERT_FILE", "NATS_CERT"),
    "key_file": ("SANDFLEET_NATS_KEY_FILE", "NATS_KEY"),
    "credentials_file": ("SANDFLEET_NATS_CREDENTIALS_FILE", "NATS_CREDS"),
}

File = str | os.PathLike[str] | None


@dataclass(frozen=True, kw_only=True)
class NatsSecurity:
    """What is left out comes from the environment."""

    ca_file: File = None
    """The authorities to trust, in place of the system's. With one, the server must speak TLS."""
    ca_data: str | None = None
    """The same as PEM text, which can travel with a URL and needs no file."""
    cert_file: File = None
    key_file: File = None
    """By default the key is in the certificate's file."""
    credentials_file: File = None
    """A .creds file with a user's JWT and seed, or an NKey seed alone."""

    def with_environment(self) -> Self:
        return type(self)(
            **{
                field: getattr(self, field) or os.environ.get(ours) or os.environ.get(theirs)
                for field, (ours, theirs) in _VARIABLES.items()
            }
        )

    def connect_options(self) -> dict[str, Any]:
        options: dict[str, Any] = {}
        if self.ca_file or self.ca_data or self.cert_file or self.key_file:
            options["tls"] = self._tls()
        if self.credentials_file:
            jwt, seed = _read_credentials(Path(self.credentials_file))
            if jwt:
                options["user_credentials"] = _Renewed(Path(self.credentials_file), jwt, seed)
            else:
                options["nkeys_seed_str"] = seed
        return options

    def _tls(self) -> ssl.SSLContext:
        try:
            context = ssl.create_default_context(
                cafile=self.ca_file and os.fspath(self.ca_file), cadata=self.ca_data or None
            )
        except (OSError, TypeError) as error:  # The second is for text that is not ASCII.
            given = " and ".join(map(str, filter(None, (self.ca_file, self.ca_data and CA_DATA_VARIABLE))))
            raise BusError(f"cannot use {given} as NATS's CA: {getattr(error, 'strerror', error)}") from None
        if self.key_file and not self.cert_file:
            raise BusError(f"the NATS key {self.key_file} was given without its certificate")
        if self.cert_file:
            try:
                # Without a password, OpenSSL would ask the terminal for one.
                context.load_cert_chain(self.cert_file, self.key_file, password="")
            except OSError as error:
                files = " and ".join(str(file) for file in (self.cert_file, self.key_file) if file)
                raise BusError(
                    f"cannot use {files} as a NATS client certificate with its key, "
                    f"in PEM and not encrypted: {error.strerror}"
                ) from None
        return context


class _Renewed(RawCredentials):
    """Read again for each connection, since a JWT expires, and put in the one layout that nats-py parses."""

    def __init__(self, path: Path, jwt: str, seed: str) -> None:
        self._path, self._last = path, (jwt, seed)

    @property
    def data(self) -> str:  # type: ignore[override]
        with contextlib.suppress(BusError):  # Caught while it is being replaced.
            self._last = _read_credentials(self._path)
        jwt, seed = self._last
        return f"BEGIN NATS USER JWT\n{jwt}\nBEGIN USER NKEY SEED\n{seed}\n"


def _read_credentials(path: Path) -> tuple[str, str]:
    """The JWT, if there is one, and the seed."""
    try:
        with path.open("rb") as file:
            text = file.read(MAX_CREDENTIALS_BYTES).decode(errors="replace")
    except OSError as error:
        raise BusError(f"cannot read the NATS credentials {path}: {error.strerror}") from None
    jwt, seed = _JWT.search(text), _SEED.search(text)
    if not seed:
        raise BusError(f"the NATS credentials {path} hold no user's seed, which starts with SU")
    return jwt[1] if jwt else "", seed[0]
