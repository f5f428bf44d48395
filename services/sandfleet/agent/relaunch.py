"""`sandfleet run agent`. It starts Python afresh, or the whole CLI would stay in the agent's memory."""

import os
import sys
from collections.abc import Sequence
from typing import NoReturn


def relaunch(arguments: Sequence[str]) -> NoReturn:
    os.execv(sys.executable, [sys.executable, "-P", "-m", "sandfleet.agent", *arguments])
