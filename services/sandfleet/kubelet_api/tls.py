"""The listener's TLS, whose certificate and authorities change while it serves."""

import ssl
import time

import structlog

from sandfleet.kube.tls import load_pair
from sandfleet.runtime.http.tls import ReplaceableTls

REPEAT_SECONDS = 60

_DISTRUST_ALERTS = ("SSLV3_ALERT_BAD_CERTIFICATE", "TLSV1_ALERT_UNKNOWN_CA")
_reported_at: dict[str, float] = {}

log = structlog.get_logger()


class ServerTls(ReplaceableTls):
    _pair = b""
    _authorities = ""

    def use_certificate(self, pair: bytes) -> None:
        """The certificate and its key, in PEM."""
        self.newest, self._pair = _context(pair, self._authorities), pair

    def trust(self, authorities: str) -> None:
        """Without any, no caller is asked for a certificate. Raises `ssl.SSLError` unless they are PEM."""
        if authorities != self._authorities:
            self.newest, self._authorities = _context(self._pair, authorities), authorities


def _context(pair: bytes, authorities: str) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.sslobject_class = _ExplainingConnection
    # No session is resumed, so every connection's certificate is checked anew.
    context.minimum_version, context.num_tickets = ssl.TLSVersion.TLSv1_3, 0
    if pair:
        load_pair(context, pair)
    if authorities:
        context.load_verify_locations(cadata=authorities)
        context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN  # As in Go, an authority need not be a root.
        context.verify_mode = ssl.CERT_OPTIONAL  # So that a caller without one can be told why it is refused.
    return context


class _ExplainingConnection(ssl.SSLObject):
    """An event loop drops a failed handshake in silence, without sending the alert that says why."""

    _failure: ssl.SSLError | None = None

    def do_handshake(self) -> None:
        if self._failure:
            raise self._failure
        try:
            super().do_handshake()
        except ssl.SSLCertVerificationError as error:
            _report(f"its certificate fails the check ({error.verify_message}): see --client-ca-file")
            self._failure = error
            raise ssl.SSLWantReadError from None  # The loop then sends what is pending, which is the alert.
        except ssl.SSLError as error:
            if getattr(error, "reason", None) in _DISTRUST_ALERTS:
                _report(
                    "it does not trust our certificate. If it is the API server, see --serving-certificate"
                )
            raise


def _report(why: str) -> None:
    """Scrapers of metrics call every Node again and again. OpenSSL has only a few dozen reasons."""
    if time.monotonic() >= _reported_at.get(why, -REPEAT_SECONDS) + REPEAT_SECONDS:
        _reported_at[why] = time.monotonic()
        log.warning("a caller's handshake failed", why=why)
