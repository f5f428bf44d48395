"""Tries to reach it from a sandbox. `probe.py` says how an attempt is written."""

import json
import secrets
import shlex
import sys
from pathlib import Path

import e2b

from tests.e2e.internet.hosts import ECHO_PORT
from tests.e2e.internet.network import arrivals
from tests.e2e.shell import run

HERE = Path(__file__).parent
SECONDS = 300


def tcp(address):
    return f"tcp {address} {ECHO_PORT}"


def udp(address):
    return f"udp {address} {ECHO_PORT}"


def only(*destinations, **more):
    """E2B's rules for a list of hosts."""
    return {"allow_out": list(destinations), "deny_out": [e2b.ALL_TRAFFIC], **more}


def new_mark():
    return f"mark{secrets.token_hex(6)}"


def command(script, *arguments):
    """A line for a shell that runs one of the scripts here."""
    return shlex.join(["python3", "-c", (HERE / script).read_text(), *map(str, arguments)])


def shell(sandbox, line, user=None):
    """In a sandbox of the E2B SDK's, or of our client's."""
    is_e2b = isinstance(sandbox, e2b.Sandbox)
    done = sandbox.commands.run(line, user=user, timeout=SECONDS) if is_e2b else sandbox.run(line, user=user)
    print(done.stderr, end="")
    return done.stdout.strip()


def outcomes(sandbox, attempts, mark=None):
    return json.loads(shell(sandbox, command("probe.py", mark or new_mark(), *attempts), "root"))


def outcomes_on_the_node(*attempts):
    return json.loads(run(sys.executable, HERE / "probe.py", new_mark(), *attempts))


def reaches(sandbox, attempts):
    return all(map(_got_through, outcomes(sandbox, attempts).values()))


def assert_reaches(sandbox, allowed=(), denied=()):
    """Each of `denied` is refused at once, and nothing of it arrives."""
    if denied:
        found = outcomes(sandbox, denied, mark := new_mark())
        assert found == dict.fromkeys(denied, False), found
    if allowed:
        found = outcomes(sandbox, allowed)
        assert all(map(_got_through, found.values())), found
    if denied:
        assert not arrivals(mark), arrivals(mark)


def _got_through(outcome):
    """True, or an address."""
    return outcome is True or (outcome and " " not in outcome)
