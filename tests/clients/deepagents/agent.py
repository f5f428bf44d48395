"""A deep agent whose backend is a sandbox. It uses each of its tools for files, and its shell."""

from deepagents import create_deep_agent
from e2b import Sandbox
from harness import ScriptedModel, await_inspection, call, say
from langchain_e2b import E2BSandbox
from langchain_openai import ChatOpenAI

PROGRAM = "/home/user/src/answer.py"

model = ScriptedModel(
    call("write_file", file_path=PROGRAM, content="print(6 * seven)\n"),
    call("execute", command="python3 src/answer.py"),
    call("edit_file", file_path=PROGRAM, old_string="seven", new_string="7"),
    call("execute", command="python3 src/answer.py | tee answer.txt"),
    call("read_file", file_path=PROGRAM),
    call("ls", path="/home/user/src"),
    call("glob", pattern="**/*.py", path="/home/user/src"),
    call("grep", pattern="6 * 7", path="/home/user/src"),
    call("execute", command="sleep 60", timeout=1),
    say("It is 42."),
)

with Sandbox.create() as sandbox:
    backend = E2BSandbox(sandbox=sandbox)
    agent = create_deep_agent(
        ChatOpenAI(model="scripted", base_url=model.url, api_key="unused"), backend=backend
    )
    state = agent.invoke({"messages": [{"role": "user", "content": "Multiply six by seven."}]})

    _, failed, _, ran, read, listed, matched, found, late = model.observations()
    assert "NameError" in failed and "exit code 1" in failed, failed
    assert ran.startswith("42\n"), ran
    assert "print(6 * 7)" in read, read
    assert all("answer.py" in each for each in (listed, matched, found)), (listed, matched, found)
    assert "timed out" in late, late
    assert state["messages"][-1].content == "It is 42."
    downloads = backend.download_files([PROGRAM, "/home/user/missing", "/home/user/src"])
    assert [each.error for each in downloads] == [None, "file_not_found", "is_directory"], downloads
    await_inspection()
