"""NATS accounts: one for the services, and one for each tenant.

Permissions alone cannot keep tenants apart: whoever shares an account can aim a reply at another's subject.
"""

import json
from collections.abc import Mapping
from typing import Any

from sandfleet.kube import Json
from sandfleet.messages import subjects
from sandfleet.messages.requests import MAX_WAIT_SECONDS
from sandfleet.resources.keys.generated import TENANTS_FILE
from sandfleet.runtime.discovery import load_sidecar, sidecar_names
from sandfleet.runtime.service import Service, Sidecar, load_services

ACCOUNT = "SANDFLEET"
ADMIN_USER = "admin"
TENANT_PREFIX = "owner-"
MAX_TENANT_CONNECTIONS = 4096
# By default NATS forgets after two minutes where a reply is to go.
REPLY_SECONDS = MAX_WAIT_SECONDS + 600


def nats_users() -> dict[str, Service]:
    sidecars = {name: load_sidecar(name) for name in sidecar_names()}
    return load_services() | {name: each for name, each in sidecars.items() if isinstance(each, Sidecar)}


def services_account(services: Mapping[str, Service], passwords: Mapping[str, str]) -> Json:
    """`passwords` has one for each service and one for the unrestricted `admin`."""
    users: list[Json] = [{"user": ADMIN_USER, "password": passwords[ADMIN_USER]}]
    for name, service in services.items():
        users.append({"user": name, "password": passwords[name], "permissions": service.nats_permissions()})
    exports = [
        *({"service": subject, "response_threshold": f"{REPLY_SECONDS}s"} for subject in _requests("*")),
        *({"stream": subject} for subject in _news("*")),
    ]
    return {"jetstream": "enabled", "users": users, "exports": exports}


def tenant_account(owner: str, password: str) -> Json:
    """The imports are what confines it. The permissions only make NATS say that a call was denied."""
    permissions = {
        "publish": {"allow": _requests(owner)},
        "subscribe": {"allow": ["_INBOX.>", *_news(owner)]},
    }
    return {
        "users": [{"user": TENANT_PREFIX + owner, "password": password, "permissions": permissions}],
        "limits": {"max_connections": MAX_TENANT_CONNECTIONS},
        "imports": [
            *({"service": {"account": ACCOUNT, "subject": subject}} for subject in _requests(owner)),
            *({"stream": {"account": ACCOUNT, "subject": subject}} for subject in _news(owner)),
        ],
    }


def accounts_block(account: Json) -> str:
    """For a server's configuration, beside which the tenants' file must be."""
    return f'accounts {{\n"{ACCOUNT}": {as_config(account)}include "{TENANTS_FILE}"\n}}\n'


def tenants_file(passwords: Mapping[str, str]) -> str:
    """One line for each, since all must fit into a Secret."""
    return "".join(
        f'"{TENANT_PREFIX}{owner}": {json.dumps(tenant_account(owner, password))}\n'
        for owner, password in sorted(passwords.items())
    )


def as_config(value: Any) -> str:
    # NATS reads JSON, but not its \u escapes.
    return json.dumps(value, indent=2, ensure_ascii=False) + "\n"


def _requests(owner: str) -> list[str]:
    return [f"{subjects.API}.*.{owner}", f"{subjects.SUBMIT}.{owner}", f"{subjects.RELEASE}.{owner}"]


def _news(owner: str) -> list[str]:
    return [f"{subjects.RESULT}.{owner}.*", f"{subjects.EVENTS}.{owner}.>"]
