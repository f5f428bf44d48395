import os
import sys

if not sys.flags.safe_path:
    del sys.path[0]  # The working directory may be a user's home, with a `random.py` of its own.

from sandfleet.agent.loading import load_main
from sandfleet.envd.pod import CRIU_SUPERVISED_VARIABLE, CRIU_VARIABLE

if os.environ.get(CRIU_VARIABLE) == "true" and CRIU_SUPERVISED_VARIABLE not in os.environ:
    from sandfleet.agent.snapshots.criu.supervisor import supervise

    supervise()

load_main()(sys.argv[1:])
