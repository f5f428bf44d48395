import sys

# asyncio loads OpenSSL if it can, for 4 MiB. The proxy imports it later, and uses no TLS of asyncio.
sys.modules["ssl"] = None  # type: ignore[assignment]
__import__("asyncio")
del sys.modules["ssl"]

from sandfleet.firewall.main import main  # noqa: E402

main(sys.argv[1:])
