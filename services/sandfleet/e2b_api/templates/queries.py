"""From the parameters of E2B's template calls to the fields of our requests. Pure."""

from multidict import MultiMapping

from sandfleet.e2b_api.errors import ApiError, unsupported
from sandfleet.e2b_api.listing import MAX_LIMIT, limit_in
from sandfleet.kube import Json
from sandfleet.messages.labels import quoted

Query = MultiMapping[str]


def refuse_others(query: Query, *known: str) -> None:
    if unknown := sorted(set(query) - set(known)):
        raise unsupported(f"the parameter {quoted(unknown[0])}")


def page(query: Query, *filters: str) -> Json:
    refuse_others(query, "limit", "nextToken", *filters)
    return {"limit": limit_in(query.get("limit", str(MAX_LIMIT))), "pageToken": query.get("nextToken")}


def builds(query: Query) -> Json:
    def listed(name: str) -> list[str] | None:
        return [each.lower() for text in query.getall(name, []) for each in text.split(",") if each] or None

    return page(query, "statuses", "tags") | {"states": listed("statuses"), "tags": listed("tags")}


def log(query: Query) -> Json:
    refuse_others(query, "logsOffset", "limit", "level")
    return {name: text if name == "level" else _number(name, text) for name, text in query.items()}


def _number(name: str, text: str) -> int:
    if not (text.isdecimal() and len(text) < 10):
        raise ApiError(400, f"{name}: must be a whole number of up to 9 digits")
    return int(text)
