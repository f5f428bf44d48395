"""Refuses a call that needs an optional library which the image lacks."""

import sys
from importlib.util import find_spec

from sandfleet.agent.http.errors import Failure
from sandfleet.envd.pod import BUNDLE_PYTHON


def require_extra(extra: str, purpose: str, *modules: str) -> None:
    if not all(map(find_spec, modules)):
        own = " and to run its own agent, not an injected one" if sys.executable == BUNDLE_PYTHON else ""
        raise Failure("unimplemented", f"{purpose}, the sandbox's image needs sandfleet[{extra}]{own}")
