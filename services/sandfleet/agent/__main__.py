import os
import sys

if not sys.flags.safe_path:
    del sys.path[0]  # The working directory may be a user's home, with a `random.py` of its own.

# aiohttp loads every trusted certificate as it is imported, which takes 2 MB. The agent speaks no TLS.
_certificates = os.environ.get("SSL_CERT_FILE")
os.environ["SSL_CERT_FILE"] = os.devnull
try:
    from sandfleet.agent.main import main
finally:
    if _certificates is None:
        del os.environ["SSL_CERT_FILE"]
    else:
        os.environ["SSL_CERT_FILE"] = _certificates

main(sys.argv[1:])
