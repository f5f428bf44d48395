"""An agent of the OpenAI Agents SDK. By default its sandbox pauses at its timeout, and wakes on a call.

Its default tools need more than chat completions, so the model is the SDK's own scripted one.
"""

import asyncio
import uuid

from agents import RunConfig, Runner
from agents.extensions.sandbox.e2b import E2BSandboxClient, E2BSandboxClientOptions
from agents.sandbox import SandboxAgent, SandboxRunConfig
from agents.testing import ScriptedModel, assistant_message, function_call
from e2b import AsyncSandbox
from harness import ASK_WAITER, START_WAITER, await_inspection, let_time_out
from openai.types.responses import ResponseCustomToolCall

ADD_PROGRAM = "*** Begin Patch\n*** Add File: src/answer.py\n+print(6 * 7)\n*** End Patch\n"

client = E2BSandboxClient()


def patch(text):
    return ResponseCustomToolCall(
        type="custom_tool_call", name="apply_patch", input=text, call_id=uuid.uuid4().hex
    )


def shell(command, **options):
    return function_call("exec_command", {"cmd": command, **options}, call_id=uuid.uuid4().hex)


async def observations(*calls, **sandbox):
    """Of one run, in which the model makes these calls."""
    model = ScriptedModel([[each] for each in (*calls, assistant_message("Done."))])
    config = RunConfig(sandbox=SandboxRunConfig(**sandbox))
    result = await Runner.run(SandboxAgent(name="coder", model=model), "Multiply.", run_config=config)
    assert result.final_output == "Done.", result.final_output
    return [call.input[-1]["output"] for call in model.calls[1:]]


async def in_a_sandbox_of_the_run():
    _, ran, failed, in_terminal = await observations(
        patch(ADD_PROGRAM),
        shell("pwd; python3 src/answer.py"),
        shell("echo oops >&2; exit 3"),
        shell("stty size", tty=True, yield_time_ms=2000),
        client=client,
        options=E2BSandboxClientOptions("e2b"),
    )
    assert "/workspace\n42" in ran, ran
    assert "code 3" in failed and "oops" in failed, failed
    assert "24 80" in in_terminal, in_terminal


async def in_a_session_that_pauses():
    async with await client.create(options=E2BSandboxClientOptions("e2b", pause_on_exit=True)) as session:
        sandbox_id = session.state.sandbox_id
        await observations(patch(ADD_PROGRAM), shell(START_WAITER), session=session)
        await let_time_out(sandbox_id)
        [woken] = await observations(shell("python3 src/answer.py | tee ~/answer.txt"), session=session)
        assert "\n42" in woken, woken
    assert (await AsyncSandbox.get_info(sandbox_id)).state == "paused"

    async with await client.resume(session.state) as session:
        assert session.state.sandbox_id == sandbox_id  # After any failure, the SDK would start another.
        [said] = await observations(shell(f"{ASK_WAITER}; cat src/answer.py"), session=session)
        assert "alive\nprint(6 * 7)" in said, said
    await_inspection()
    assert await AsyncSandbox.kill(sandbox_id)


async def main():
    await in_a_sandbox_of_the_run()
    await in_a_session_that_pauses()


asyncio.run(main())
