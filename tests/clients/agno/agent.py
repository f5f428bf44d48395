"""An Agno agent with its E2B toolkit. It runs code and commands, draws a chart and starts a server."""

import time
from pathlib import Path

import httpx
from agno.agent import Agent
from agno.models.openai import OpenAIChat
from agno.tools.e2b import E2BTools
from harness import ScriptedModel, await_inspection, call, say

DRAW = """
import matplotlib.pyplot as plt
plt.bar(["six", "seven"], [6, 7])
plt.title("Factors")
plt.show()
"""

model = ScriptedModel(
    call("write_file_content", file_path="six.txt", content="6"),
    call("run_python_code", code="open('answer.txt', 'w').write(str(int(open('six.txt').read()) * 7))"),
    call("run_command", command="echo the answer is $(cat answer.txt)"),
    call("list_files", directory_path="/home/user"),
    call("run_python_code", code=DRAW),
    call("download_png_result", output_path="chart.png"),
    call("download_chart_data", output_path="chart.json"),
    call("set_sandbox_timeout", timeout=1000),
    call("run_server", command="python3 -m http.server 8000 --bind 127.0.0.1", port=8000),
    say("It is 42."),
)
tools = E2BTools()
agent = Agent(
    model=OpenAIChat("scripted", base_url=model.url, api_key="unused"), tools=[tools], telemetry=False
)
result = agent.run("Multiply six by seven, and show your work.")

_, _, echoed, listed, _, _, chart_tool, _, server = model.observations()
assert "the answer is 42" in echoed, echoed
assert "answer.txt (File, 2 bytes)" in listed, listed
assert Path("chart.png").read_bytes().startswith(b"\x89PNG")
chart = tools.last_execution.results[0].chart
assert (chart.title, [(bar.label, bar.value) for bar in chart.elements]) == (
    "Factors",
    [("six", 6), ("seven", 7)],
)
# The tool gets the chart, and then takes the SDK's object for a dict. No server can prevent that.
assert "'BarChart' object has no attribute 'get'" in chart_tool, chart_tool
assert tools.sandbox.get_info().end_at.timestamp() > time.time() + 600
assert result.content == "It is 42.", result.content

# The gateway waits a moment for a port to open, so each attempt takes time.
url = server.replace("http://", "https://") + "/answer.txt"
assert any(httpx.get(url, timeout=60).text == "42" for _ in range(30))
await_inspection()
tools.shutdown_sandbox()
