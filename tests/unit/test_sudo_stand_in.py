import os
import pwd
import subprocess
import tempfile
from pathlib import Path

import pytest

from sandfleet.agent.system.sudo import provide_sudo


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can make a setuid program of root's")
def test_the_stand_in_for_sudo_serves_the_sudoers_and_nobody_else():
    sudoer, other = pwd.getpwnam("daemon"), pwd.getpwnam("nobody")
    with tempfile.TemporaryDirectory() as folder:
        Path(folder).chmod(0o755)
        sudo = Path(folder, "sudo")
        provide_sudo({sudoer.pw_uid}, sudo, Path(folder, "helpers"))
        # This machine may have the real one.
        sudo.write_text(sudo.read_text().replace("/usr/bin/sudo", f"{folder}/absent"))

        def run(account, *command):
            ids = {"user": account.pw_uid, "group": account.pw_gid, "extra_groups": []}
            done = subprocess.run(command, **ids, cwd="/", capture_output=True, text=True, check=False)
            return done.returncode, (done.stdout + done.stderr).strip()

        shown = "echo $(id -ru) $(id -u) $(id -g) $HOME $A; exit 3"
        assert run(sudoer, sudo, "-n", "A=1", "sh", "-c", shown) == (3, "0 0 0 /root 1")
        assert run(sudoer, sudo, sudo, "-u", "nobody", "whoami") == (0, "nobody")
        assert run(sudoer, sudo, "-u", "absent", "true") == (1, "sudo: unknown user absent")
        assert run(other, sudo, "true") == (1, "sudo: nobody may not use sudo")
        assert run(other, "test", "-e", f"{folder}/helpers/{sudoer.pw_uid}/setpriv")[0] == 1
