"""Failures of a Kubernetes call, named for what the caller can conclude."""

import re

import orjson


class CredentialsError(Exception):
    """No usable kubeconfig or service account was found."""


class KubeError(Exception):
    """A failed call. `status` is the HTTP status, or 0 if no answer came."""

    def __init__(self, message: str, status: int = 0) -> None:
        super().__init__(message)
        self.status = status


class NotFound(KubeError):
    """The object or its namespace does not exist."""


class NotServed(KubeError):
    """The server does not know the resource, or not yet. This says nothing about any object."""


class Conflict(KubeError):
    """A precondition failed, or the name is taken."""


class Expired(KubeError):
    """The version or continue token is too old: list again."""


class Forbidden(KubeError):
    """A quota or an admission rule said no."""


class Denied(KubeError):
    """We lack the right. A server that has just started says so too, until it has loaded its roles."""


class Rejected(KubeError):
    """The request itself is wrong, and repeating it cannot help."""


class Unavailable(KubeError):
    """No usable answer came. A write may or may not have happened."""


class QuotaConflict(Unavailable):
    """A quota changed while the write was being charged to it. Nothing was written, so try again."""


class WebhookFailed(Unavailable):
    """An admission webhook that must be asked gave no answer. Nothing was written, so try again."""


_BY_STATUS: dict[int, type[KubeError]] = {
    400: Rejected,
    403: Forbidden,
    404: NotFound,
    409: Conflict,
    410: Expired,
    413: Rejected,
    415: Rejected,
    422: Rejected,
}
_RBAC_DENIAL = re.compile(r'User ".*" cannot \w+ resource')
# /readyz lists these too, and they would crowd out the ones that fail.
_PASSED_CHECK = re.compile(r"\[\+\].*\n")
MAX_MESSAGE_CHARS = 1000


def error_for(status: int, body: bytes) -> KubeError:
    try:
        answer = orjson.loads(body)
        message, reason = str(answer["message"]), answer.get("reason")
        details = dict(answer.get("details") or {})
    except (ValueError, KeyError, TypeError):
        message, reason, details = f"HTTP {status}: {body.decode(errors='replace').strip()}", None, {}
        message = _PASSED_CHECK.sub("", message)
    kind = _BY_STATUS.get(status, Unavailable)
    if kind is NotFound and "name" not in details:
        kind = NotServed
    elif kind is Forbidden and _RBAC_DENIAL.search(message):
        kind = Denied
    # Admission can answer 409 too, which says nothing of the object or its name.
    elif kind is Conflict and message.startswith("admission webhook "):
        kind = Forbidden
    elif kind is Conflict and reason == "Conflict" and str(details.get("kind")).endswith("resourcequotas"):
        kind = QuotaConflict
    elif status == 500 and "failed calling webhook " in message:
        kind = WebhookFailed
    return kind(message[:MAX_MESSAGE_CHARS], status)
