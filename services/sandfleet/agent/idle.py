"""`python -m sandfleet.agent.idle`: process 1 of a container whose image's entrypoint must not run."""

import signal
import sys

if __name__ == "__main__":
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # The kernel then reaps the orphans that it inherits.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    while True:
        signal.pause()
