"""The authorities that the sandbox trusts. Every Pod writes them, so this imports nothing large."""

import os
import re
from pathlib import Path

from sandfleet.egress.pod import AUTHORITIES_VARIABLE, AUTHORITY_FILE, BUNDLE_FILE
from sandfleet.firewall.logs import log_event

SYSTEM_BUNDLES = (
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/ssl/cert.pem",
)
_CERTIFICATE = re.compile(rb"-----BEGIN CERTIFICATE-----[^-]+-----END CERTIFICATE-----")


def system_authorities() -> bytes:
    return next((path.read_bytes() for path in map(Path, SYSTEM_BUNDLES) if path.is_file()), b"")


def added_authorities() -> bytes:
    """The administrator's, in PEM. A key beside them is left out."""
    text = os.environb.get(AUTHORITIES_VARIABLE.encode(), b"")
    if path := os.environ.get("SSL_CERT_FILE"):
        text += Path(path).read_bytes()
    return b"".join(certificate + b"\n" for certificate in _CERTIFICATE.findall(text))


def write_trust(directory: Path, seed: str) -> None:
    """A forked child does it, so that the libraries that it needs do not stay in memory."""
    if not (child := os.fork()):
        try:
            # It must not keep the ruleset's owner alive.
            os.closerange(3, os.sysconf("SC_OPEN_MAX"))
            _write(directory, seed)
            os._exit(0)
        except Exception as error:
            log_event("cannot write the trust files", "error", reason=str(error))
        finally:
            os._exit(1)
    if os.waitpid(child, 0)[1]:
        raise OSError(f"cannot write the trust files in {directory}: see the firewall's log")


def _write(directory: Path, seed: str) -> None:
    from sandfleet.firewall.proxy.authority import Authority

    own = Authority(seed).certificate() + added_authorities()
    # Each file is replaced in one step, since the sandbox may be reading it.
    for name, content in ((AUTHORITY_FILE, own), (BUNDLE_FILE, own + system_authorities())):
        draft = directory / f".{name}"
        draft.unlink(missing_ok=True)
        with draft.open("xb") as file:
            os.fchmod(file.fileno(), 0o644)
            file.write(content)
        draft.replace(directory / name)
