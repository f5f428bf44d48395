"""Every Pod has a firewall, so it starts by keeping large modules that it never uses out of memory."""

import sys
from types import ModuleType

# asyncio loads OpenSSL if it can, for 4 MiB. The proxy imports it later, and uses no TLS of asyncio.
sys.modules["ssl"] = None  # type: ignore[assignment]
__import__("asyncio")
del sys.modules["ssl"]
# So does hashlib, which dnspython imports. It has hashes of its own to fall back on.
sys.modules["_hashlib"] = None  # type: ignore[assignment]
# dnspython looks for its optional packages with this, for 3 MiB. With an empty one it finds none.
sys.modules["importlib.metadata"] = ModuleType("importlib.metadata")

from sandfleet.firewall.main import main  # noqa: E402

main(sys.argv[1:])
