"""`run_code` on real Jupyter kernels, through the real SDK."""

import base64
import json

import pytest
from e2b import NotFoundException, TimeoutException

from tests.support.agents import SDKS, SECRET, done, initialised_agent, process_status, standstill
from tests.support.waiting import eventually


@pytest.fixture(scope="module")
def agent(tmp_path_factory):
    with initialised_agent(tmp_path_factory.mktemp("agent"), "--warm-kernel", "true") as agent:
        yield agent
        assert agent.peak_mebibytes() < 50


@pytest.fixture(params=SDKS)
async def sandbox(request, agent):
    return agent.sdk(request.param)


async def test_cells_share_state_and_stream_their_output(sandbox):
    first = await done(sandbox.run_code("import sys; x = 20"))
    seen = []
    code = "print('a\\u2028é'); print('oops', file=sys.stderr); x + 22"
    second = await done(sandbox.run_code(code, on_stdout=lambda message: seen.append(message.line)))
    assert (second.text, "".join(seen), "".join(second.logs.stderr)) == ("42", "a\u2028é\n", "oops\n")
    assert second.execution_count == first.execution_count + 1


async def test_a_warm_kernel_has_the_variables_of_init_and_a_cell_its_own(agent, sandbox):
    code = "import os; [os.environ['SECRET'], os.environ.get('OWN'), os.getcwd()]"
    own = await done(sandbox.run_code(code, envs={"SECRET": "other", "OWN": "1"}))
    assert own.results[0].json == ["other", "1", str(agent.home)]
    assert (await done(sandbox.run_code(code))).results[0].json == [SECRET, None, str(agent.home)]
    assert (await done(sandbox.run_code("os.environ['SECRET']"))).text == SECRET


async def test_an_error_is_returned(sandbox):
    error = (await done(sandbox.run_code("def fail(): 1 / 0\nfail()"))).error
    assert (error.name, error.value) == ("ZeroDivisionError", "division by zero")
    assert "in fail" in error.traceback and "\x1b" not in error.traceback
    assert (await done(sandbox.run_code("input()"))).error.name == "StdinNotImplementedError"


async def test_data_frames_and_plots_are_results(sandbox):
    code = "import pandas; pandas.DataFrame({'a': [1, 2], 'b': [0.5, None]})"
    (table,) = (await done(sandbox.run_code(code))).results
    assert table.is_main_result and table.data == {"a": [1, 2], "b": [0.5, None]} and "<table" in table.html

    code = "import matplotlib.pyplot as plt; plt.plot([1, 2]); plt.show()"
    (plot,) = (await done(sandbox.run_code(code))).results
    assert not plot.is_main_result and base64.b64decode(plot.png).startswith(b"\x89PNG")
    assert (plot.chart.type, plot.chart.elements[0].points) == ("line", [(0, 1), (1, 2)])


async def test_a_chart_that_cannot_be_read_costs_no_picture(agent):
    code = "import matplotlib.pyplot as plt; plt.plot([1, 2]); plt.gcf().get_suptitle = None"
    ran = await agent.sdk().run_code(code)
    assert (ran.error, ran.logs.stderr, ran.results[0].formats()) == (None, [], ["text", "png"])


async def test_what_json_cannot_hold_costs_a_cell_nothing_else(agent):
    code = r"import pandas; print('before \ud800 after'); pandas.DataFrame({'image': [b'\xff']})"
    ran = await agent.sdk().run_code(code)
    assert (ran.error, "".join(ran.logs.stdout)) == (None, "before \\ud800 after\n")
    assert ran.results[0].formats() == ["text", "html"]


async def test_a_context_has_its_own_state_and_folder_until_restarted_or_removed(sandbox, tmp_path):
    (tmp_path / "local_module.py").write_text("NAME = 'local'")
    context = await done(sandbox.create_code_context(cwd=str(tmp_path)))
    first, *_, last = await done(sandbox.list_code_contexts())
    assert (first.id, last.id) == ("default", context.id)
    await done(sandbox.run_code("import os, local_module; mine = local_module.NAME", context=context))
    result = await done(sandbox.run_code("[mine, os.getpid()]", context=context))
    name, pid = result.results[0].json
    assert (name, result.execution_count) == ("local", 2)
    assert (await done(sandbox.run_code("mine"))).error.name == "NameError"

    await done(sandbox.restart_code_context(context))
    await eventually(lambda: not process_status(pid))
    assert (await done(sandbox.run_code("mine", context=context))).error.name == "NameError"
    await done(sandbox.remove_code_context(context))
    with pytest.raises(NotFoundException):
        await done(sandbox.run_code("1", context=context))


async def test_a_timeout_interrupts_the_cell_and_keeps_the_state(sandbox):
    await done(sandbox.run_code("import time; kept = 1"))
    with pytest.raises(TimeoutException):
        await done(sandbox.run_code("time.sleep(600)", timeout=0.5))
    after = await done(sandbox.run_code("kept"))
    assert (after.text, after.error) == ("1", None)


@pytest.mark.system
async def test_a_late_reader_loses_no_output(agent):
    code = """
for n in range(3000):
    display({"text/plain": f"{n:9000}"}, raw=True)
    if n % 10 == 0:
        __import__("pathlib").Path("progress").write_text(str(n))
"""
    progress = agent.home / "progress"
    async with agent.http() as http, http.post("/execute", json={"code": code}) as answer:
        await standstill(lambda: progress.exists() and progress.read_text())
        lines = [json.loads(line) async for line in answer.content]
    assert [int(line["text"]) for line in lines if line["type"] == "result"] == list(range(3000))


async def test_a_slow_reader_holds_back_a_cell_that_prints_without_end(agent):
    code = """
for n in range(1, 2000):
    print("x" * 100_000)
    __import__("pathlib").Path("printed").write_text(str(n))
"""
    printed = agent.home / "printed"
    async with agent.http() as http, http.post("/execute", json={"code": code}):
        await standstill(lambda: printed.exists() and printed.read_text())
        assert int(printed.read_text()) < 500
    assert (await agent.sdk().run_code("n < 1999")).text == "True"


async def test_a_thread_that_prints_between_cells_goes_on(agent):
    code = """
import pathlib, threading, time
def chatter():
    while not pathlib.Path("go").exists():
        time.sleep(0.01)
    for _ in range(1500):
        print("x" * 1000, flush=True)
    pathlib.Path("finished").touch()
threading.Thread(target=chatter).start()
"""
    await agent.sdk().run_code(code)
    (agent.home / "go").touch()
    await eventually((agent.home / "finished").exists)


async def test_a_dead_kernel_is_reported_and_replaced(agent):
    sandbox = agent.sdk()
    assert (await sandbox.run_code("import os; os._exit(1)")).error.name == "DeadKernelError"
    assert (await sandbox.run_code(" ")).error is None  # IPython runs none of its hooks for this one.
    assert (await sandbox.run_code("import os; os.environ['SECRET']")).text == SECRET


@pytest.mark.system
async def test_the_number_of_contexts_is_limited(tmp_path):
    with initialised_agent(tmp_path) as agent:
        assert [(await agent.call("contexts", {}))[0] for _ in range(33)] == [200] * 32 + [429]
