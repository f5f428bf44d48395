"""Pydantic AI's coder. Its sandbox pauses at its timeout, and the next run of the conversation resumes it."""

import asyncio

from harness import ASK_WAITER, START_WAITER, ScriptedModel, await_inspection, call, let_time_out, say
from pydantic_ai import Agent
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider
from pydantic_ai_harness.coder import Coder
from pydantic_ai_harness.e2b_sandbox import E2BSandbox

PROGRAM = "answer.py"

model = ScriptedModel(
    call("write_file", path=PROGRAM, content="print(6 * seven)\n"),
    call("shell", command=f"{START_WAITER}; python3 {PROGRAM}"),
    call("edit_file", path=PROGRAM, old_text="seven", new_text="7"),
    call("list_files"),
    call("grep", pattern="print"),
    say("It is fixed."),
    call("read_file", path=PROGRAM),
    call("shell", command=f"{ASK_WAITER}; python3 {PROGRAM} | tee answer.txt"),
    say("It is 42."),
)
sandboxes = E2BSandbox()
agent = Agent(
    OpenAIChatModel("scripted", provider=OpenAIProvider(base_url=model.url, api_key="unused")),
    capabilities=[sandboxes, Coder()],
)


async def main():
    first = await agent.run("Write a program that multiplies six by seven.")
    await let_time_out(first.workspace.ref.id)
    second = await agent.run("Run it.", message_history=first.all_messages())

    _, failed, _, listed, found, _, read, ran = model.observations()
    assert "NameError" in failed, failed
    assert PROGRAM in listed and PROGRAM in found, (listed, found)
    assert "print(6 * 7)" in read, read
    assert "alive\n42" in ran, ran
    assert (second.output, second.workspace.ref) == ("It is 42.", first.workspace.ref)
    await_inspection()
    await sandboxes.destroy(second.workspace.ref)


asyncio.run(main())
