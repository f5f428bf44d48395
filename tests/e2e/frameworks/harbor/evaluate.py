"""Harbor's command runs each task with its oracle, and a copy whose solution is wrong."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

for task in list(Path("tasks").iterdir()):
    wrong = shutil.copytree(task, task.with_name(f"{task.name}-wrong"))
    (wrong / "solution/solve.sh").write_text("#!/bin/bash\necho 41 > answer.txt\n")

harbor = Path(sys.executable).with_name("harbor")
subprocess.run([harbor, "run", "--path=tasks", "--env=e2b", "--agent=oracle"], check=True)

grades = {}
for file in Path("jobs").glob("*/*/result.json"):
    trial = json.loads(file.read_text())
    assert not trial["exception_info"], trial["exception_info"]["exception_traceback"]
    seen = (file.parent / "verifier/test-stdout.txt").read_text().strip()
    grades[trial["task_name"]] = [trial["verifier_result"]["rewards"]["reward"], seen]
Path("results.json").write_text(json.dumps(grades))
