"""verifiers' command runs its default harness in the sandbox, once with a model that is right and once not.

The harness calls the model through a port of this machine. By default that takes a tunnel from the
framework's makers, so here it is given the address in HOST.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

from harness import ScriptedModel, call, say

PORT = 8100
MULTIPLY = "python -c 'import math; print(math.prod(map(int, open(0))))' < factors.txt"

grades = {}
for name, command in {"right": MULTIPLY, "wrong": "echo 41"}.items():
    model = ScriptedModel(call("bash", command=f"{command} > answer.txt"), say("Done."))
    options = {
        "env.agent.runtime.type": "e2b",
        "env.interception.type": "server",
        "env.interception.tunnel.type": "custom",
        "env.interception.tunnel.url": f"http://{os.environ['HOST']}:{PORT}",
        "env.interception.tunnel.port": str(PORT),
        "client.base-url": model.url,
        "run.name": name,
    }
    flags = [word for key, value in options.items() for word in (f"--{key}", value)]
    program = Path(sys.executable).with_name("vf-eval")
    subprocess.run(
        [program, "products", "--no-push", "--no-rich", *flags],
        env=os.environ | {"PYTHONPATH": "."},
        check=True,
    )
    [trace] = json.loads(Path("outputs", name, "traces.jsonl").read_text())["traces"]
    assert trace["ok"], trace
    grades[name] = [trace["rewards"]["is_right"]["score"], trace["metrics"]["answer"]]
Path("results.json").write_text(json.dumps(grades))
