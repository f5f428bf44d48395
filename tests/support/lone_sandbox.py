"""`lone_sandbox.py DIRECTORY BWRAP PASTA NODE NFTABLES SCRIPT...` starts a sandbox with no stack around it.

It prints what the node would warn of. Then it runs each script as a new node would, and removes the sandbox.
"""

import subprocess
import sys
from pathlib import Path

from sandfleet.devstack.node.child import Child
from sandfleet.devstack.node.sandbox.trial import POD, prepare_for_sandboxes
from sandfleet.devstack.node.sandbox.workspace import SandboxWorkspace
from sandfleet.devstack.node.workspace import Host
from sandfleet.runtime import event_loop


async def main(directory, *arguments):
    programs, scripts = arguments[:4], arguments[4:]
    host = Host(Path(directory), Path(directory, "pods"), Path(directory, "logs"), *programs)
    print(*await prepare_for_sandboxes(host), sep="\n")
    pod = POD | {"metadata": {"uid": "lone", "name": "lone", "namespace": "default"}}
    for script in scripts:
        workspace = SandboxWorkspace(host, pod, "127.0.0.9")
        log = workspace.log_path("main")
        await workspace.start()
        code = await (await Child.start(workspace.prepare(["bash", "-exc", script], {}, ""), log)).wait()
        await workspace.stop()
        assert code == 0, log.read_text()
    closed = subprocess.check_output(["find", host.homes, "-type", "d", "!", "-perm", "-700"])
    assert not closed, "`rm -r` could not remove the stack's directory"
    workspace.remove()
    assert not (host.homes / "lone").exists()


event_loop.run(main(*sys.argv[1:]))
