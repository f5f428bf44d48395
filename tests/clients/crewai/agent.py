"""A crew with each of CrewAI's E2B tools, on the older SDKs that it pins.

Its `run_code` ignores E2B_SANDBOX_URL, and goes to the sandbox's own host over TLS.
"""

from importlib.metadata import version

from crewai import LLM, Agent, Crew, Task
from crewai_tools import E2BExecTool, E2BFileTool, E2BPythonTool
from e2b_code_interpreter import Sandbox
from harness import ScriptedModel, await_inspection, call, say

assert version("e2b").startswith("2.20."), version("e2b")

model = ScriptedModel(
    call("files", action="write", path="/home/user/six.txt", content="6"),
    call("code", code="product = int(open('six.txt').read()) * 7\nproduct"),
    call("code", code="open('answer.txt', 'w').write(str(product))"),
    call("code", code="echo bash read $(cat answer.txt)", language="bash"),
    call("shell", command="echo $(id -un) has $(ls *.txt)"),
    call("files", action="info", path="/home/user/answer.txt"),
    call("throwaway_shell", command="test -e answer.txt || echo another sandbox"),
    say("It is 42."),
)

with Sandbox.create() as sandbox:
    shared = {"sandbox_id": sandbox.sandbox_id}
    agent = Agent(
        role="Calculator",
        goal="Multiply numbers",
        backstory="Works in a sandbox.",
        llm=LLM(model="openai/gpt-4o", base_url=model.url, api_key="unused"),
        tools=[
            E2BFileTool(name="files", **shared),
            E2BPythonTool(name="code", **shared),
            E2BExecTool(name="shell", **shared),
            E2BExecTool(name="throwaway_shell"),
        ],
    )
    task = Task(description="Multiply six by seven.", expected_output="The product", agent=agent)
    result = Crew(agents=[agent], tasks=[task], tracing=False).kickoff()

    _, product, _, bash, shell, info, elsewhere = model.observations()
    assert "'text': '42'" in product, product
    assert "bash read 42" in bash, bash
    assert "user has answer.txt six.txt" in shell, shell
    assert "'size': 2" in info, info
    assert "another sandbox" in elsewhere, elsewhere
    assert result.raw == "It is 42.", result.raw
    await_inspection()
