import sys

# asyncio loads OpenSSL if it can, for 4 MiB. The proxy imports it when needed, and does not use asyncio's TLS.
sys.modules["ssl"] = None  # type: ignore[assignment]
__import__("asyncio")
del sys.modules["ssl"]

from sandfleet.firewall.main import main  # noqa: E402

main(sys.argv[1:])
