"""An owner's network rules as a Sandbox and a snapshot store them. Pure."""

from functools import lru_cache

from pydantic import ValidationError

from sandfleet.kube import Json
from sandfleet.messages.network import NetworkRules
from sandfleet.resources import names
from sandfleet.resources.sandboxes.firewall import defaults_of

# In place of stored rules that cannot be read.
UNREADABLE = NetworkRules(allow_internet_access=False)


def stored_form(rules: NetworkRules) -> str:
    return rules.encode().decode()


def stored_rules_of(sandbox: Json) -> str | None:
    """A Sandbox's own rules, or else its pool's defaults."""
    own: str | None = sandbox["metadata"].get("annotations", {}).get(names.NETWORK_ANNOTATION)
    defaults = defaults_of(sandbox["spec"].get("firewall"))
    return stored_form(defaults) if own is None and defaults else own


@lru_cache(maxsize=256)
def read_rules(stored: str) -> NetworkRules:
    """The result is shared, so it may not be changed."""
    try:
        return NetworkRules.model_validate_json(stored)
    except ValidationError:
        return UNREADABLE
