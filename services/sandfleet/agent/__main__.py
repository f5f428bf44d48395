import sys

if not sys.flags.safe_path:
    del sys.path[0]  # The working directory may be a user's home, with a `random.py` of its own.

from sandfleet.agent.loading import load_main

load_main()(sys.argv[1:])
