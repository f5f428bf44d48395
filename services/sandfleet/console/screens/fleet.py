"""Fleet, which is the administrator's: clusters, services, offloaded namespaces and search."""

import asyncio
import contextlib
import re
import ssl
from collections.abc import AsyncIterator
from pathlib import Path

from aiohttp import web

from sandfleet.client.search import SearchApi, SearchError, continue_token
from sandfleet.console.routing import Routes, poll
from sandfleet.console.settings import ConsoleSettings
from sandfleet.console.viewer import Viewer
from sandfleet.kube import CredentialsError, Kube, KubeError, Unavailable
from sandfleet.kube.credentials import Credentials, load_credentials
from sandfleet.messages.errors import Code, SandfleetError
from sandfleet.resources.names import FUZZY_NAME_LABEL

ROWS_SHOWN = 200
SEARCH_SECONDS = 30

routes = Routes()


@routes.feed("/api/fleet")
def fleet(viewer: Viewer, _: web.Request) -> AsyncIterator[object]:
    return poll(viewer.admin.fleet)


@routes.get("/api/search")
async def search(viewer: Viewer, request: web.Request) -> object:
    """Only the table's cells are passed on, since an object itself may hold an owner's secrets."""
    viewer.require_admin()
    asked = {name: request.query.get(name, "").strip() for name in ("name", "labels", "cluster", "namespace")}
    if not re.fullmatch(r"[A-Za-z0-9._:-]*", asked["name"]):
        raise SandfleetError(Code.INVALID, "name: may hold only letters, digits and . _ : -")
    selectors = asked["labels"], asked["name"] and f"{FUZZY_NAME_LABEL} in ({asked['name']})"
    query = {
        "labelSelector": ",".join(filter(None, selectors)),
        "clusters": asked["cluster"],
        "namespaces": asked["namespace"],
    }
    warnings: list[str] = []
    try:
        async with asyncio.timeout(SEARCH_SECONDS), _connected(viewer.settings, warnings) as api:
            target = await api.target(request.query.get("kind", ""), "")
            async with contextlib.aclosing(
                api.pages(target, query, limit=ROWS_SHOWN, as_table=True)
            ) as pages:
                table = await anext(pages)
    except (Unavailable, CredentialsError, OSError) as error:
        raise SandfleetError(Code.UNAVAILABLE, f"search does not answer: {error}") from None
    except (KubeError, SearchError) as error:
        raise SandfleetError(Code.INVALID, str(error)) from None
    shown = [index for index, column in enumerate(table["columnDefinitions"]) if not column.get("priority")]
    columns = [table["columnDefinitions"][index]["name"] for index in shown]
    rows = [[row["cells"][index] for index in shown] for row in table["rows"] or ()]
    if target.lacks_namespace_column:
        columns.insert(1, "Namespace")
        for cells, row in zip(rows, table["rows"] or (), strict=True):
            cells.insert(1, row["object"]["metadata"].get("namespace"))
    more = bool(continue_token(table))
    return {"columns": columns, "rows": rows, "more": more, "warnings": list(dict.fromkeys(warnings))}


@contextlib.asynccontextmanager
async def _connected(settings: ConsoleSettings, warnings: list[str]) -> AsyncIterator[SearchApi]:
    """With the console's own token for the hub, which is what search checks."""
    if not settings.search_url:
        raise SandfleetError(Code.WRONG_STATE, "the console knows of no search service: see its --search-url")
    own = await load_credentials(settings.kubeconfig, settings.context)
    server = settings.search_url.rstrip("/")
    credentials = Credentials(
        server=server, tls=_trusting(settings.search_cert_file), authorization=own.authorization
    )
    async with Kube(credentials, None, "sandfleet-console", on_warning=warnings.append) as kube:
        yield SearchApi(kube, server, "", warnings.append)


def _trusting(cert_file: str | None) -> ssl.SSLContext:
    """That one certificate, whatever its names. The authorities after it have signed others too."""
    if not cert_file:
        return ssl.create_default_context()
    own, end, _ = Path(cert_file).read_text().partition(ssl.PEM_FOOTER)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.load_verify_locations(cadata=own + end)
    context.check_hostname = False
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    return context
