"""Harbor's command runs one task under several network policies. Each phase notes what it reaches."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

POLICIES = {
    "closed": 'network_mode = "no-network"',
    "hosts": 'network_mode = "allowlist"\nallowed_hosts = ["api.example.com", "*.files.example.com"]',
    "open-until-graded": 'network_mode = "public"\n[verifier]\nnetwork_mode = "no-network"',
}

for name, policy in POLICIES.items():
    task = shutil.copytree("network-task", f"confined/{name}")
    with Path(task, "task.toml").open("a") as file:
        print(policy, file=file)

harbor = Path(sys.executable).with_name("harbor")
subprocess.run([harbor, "run", "--path=confined", "--env=e2b", "--agent=oracle"], check=True)

reached = {}
for result in Path("jobs").glob("*/*/result.json"):
    trial = json.loads(result.read_text())
    assert not trial["exception_info"], trial["exception_info"]["exception_traceback"]
    lines = (result.parent / "verifier/test-stdout.txt").read_text().splitlines()
    reached[trial["task_name"]] = [trial["verifier_result"]["rewards"]["reward"], *lines]
Path("results.json").write_text(json.dumps(reached))
