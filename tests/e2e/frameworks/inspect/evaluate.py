"""Inspect runs a task from a Dockerfile and one from an image. Its mock model runs what each prompt says."""

import json
from pathlib import Path

from inspect_ai import Task, eval
from inspect_ai.dataset import Sample
from inspect_ai.model import ModelOutput, ModelUsage, get_model
from inspect_ai.scorer import CORRECT, INCORRECT, Score, accuracy, scorer
from inspect_ai.solver import generate, use_tools
from inspect_ai.tool import bash
from inspect_ai.util import sandbox

ANSWER = "/tmp/answer.txt"


def obey(messages, *_):
    if messages[-1].role == "user":
        output = ModelOutput.for_tool_call("mockllm", "bash", {"command": messages[-1].text})
    else:
        output = ModelOutput.from_content("mockllm", "Done.")
    output.usage = ModelUsage()  # Or it would download a tokenizer to count them.
    return output


@scorer(metrics=[accuracy()])
def answer_file():
    async def score(_, target):
        answer = (await sandbox().read_file(ANSWER)).strip()
        return Score(value=CORRECT if answer == target.text else INCORRECT, answer=answer)

    return score


def task(name, config, solution):
    # They append, so a sandbox that two samples shared would fail one.
    commands = {"right": solution, "again": solution, "wrong": "echo 41"}
    return Task(
        name=name,
        dataset=[Sample(f"{command} >> {ANSWER}", id=key, target="42") for key, command in commands.items()],
        solver=[use_tools(bash()), generate()],
        scorer=answer_file(),
        sandbox=("e2b", str(Path("environment", config).resolve())),
    )


grades = {}
for log in eval(
    [task("dockerfile", "Dockerfile", "cat product.txt"), task("image", "compose.yaml", "echo $PRODUCT")],
    model=get_model("mockllm/model", custom_outputs=obey),
):
    assert log.status == "success", log.error.traceback
    for sample in log.samples:
        [score] = sample.scores.values()
        grades[f"{log.eval.task} {sample.id}"] = [score.value, score.answer]
Path("results.json").write_text(json.dumps(grades))
