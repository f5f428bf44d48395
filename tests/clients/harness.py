"""What each framework's script imports: a scripted model, and a pause in which the test inspects the sandbox.

It runs in the frameworks' environments, so it needs only the standard library and their `e2b`.
"""

import asyncio
import json
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

from e2b import AsyncSandbox

INSPECT = "The sandbox is ready for inspection."
# A process that waits to be asked, and then says what only its memory holds.
START_WAITER = (
    "mkfifo /tmp/ask /tmp/say; setsid -f sh -c 'read _ </tmp/ask; echo $0 >/tmp/say' alive >/dev/null 2>&1"
)
ASK_WAITER = "echo >/tmp/ask; cat /tmp/say"


def say(text):
    return {"content": text}


def call(tool, **arguments):
    function = {"name": tool, "arguments": json.dumps(arguments)}
    return {"content": None, "tool_calls": [{"type": "function", "function": function}]}


class ScriptedModel:
    """Serves OpenAI's chat completions, with one of `turns` for each request."""

    def __init__(self, *turns):
        self._turns = turns
        self._requests = []
        answer = self._answer

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
                completion, is_streamed = answer(request), request.get("stream")
                body = _as_events(completion) if is_streamed else json.dumps(completion)
                self.send_response(200)
                self.send_header("Content-Type", "text/event-stream" if is_streamed else "application/json")
                self.end_headers()
                self.wfile.write(body.encode())

            def log_message(self, *_):
                pass

        server = HTTPServer(("127.0.0.1", 0), Handler)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        self.url = f"http://127.0.0.1:{server.server_port}/v1"

    def observations(self):
        """What the framework told the model after each turn but the last."""
        assert len(self._requests) == len(self._turns), self._requests[-1]["messages"]
        return [_since_last_turn(request["messages"]) for request in self._requests[1:]]

    def _answer(self, request):
        number = len(self._requests)
        self._requests.append(request)
        message = {"role": "assistant", **self._turns[number]}
        for tool_call in message.get("tool_calls", ()):
            tool_call["id"] = f"call_{number}"
        reason = "tool_calls" if "tool_calls" in message else "stop"
        return {
            "id": f"turn_{number}",
            "object": "chat.completion",
            "created": 0,
            "model": request["model"],
            "choices": [{"index": 0, "message": message, "finish_reason": reason}],
            "usage": {"prompt_tokens": 1, "completion_tokens": 1, "total_tokens": 2},
        }


def _as_events(completion):
    """A stream of one chunk."""
    [choice] = completion["choices"]
    delta = choice.pop("message")
    for index, tool_call in enumerate(delta.get("tool_calls", ())):
        tool_call["index"] = index
    chunk = completion | {"object": "chat.completion.chunk", "choices": [choice | {"delta": delta}]}
    return f"data: {json.dumps(chunk)}\n\ndata: [DONE]\n\n"


def _since_last_turn(messages):
    last = max(index for index, message in enumerate(messages) if message["role"] == "assistant")
    contents = [message["content"] for message in messages[last + 1 :]]
    parts = [part for each in contents for part in ([{"text": each}] if isinstance(each, str) else each)]
    return "\n".join(part.get("text", "") for part in parts)


async def let_time_out(sandbox_id):
    """Ends the sandbox's time now, and waits until it has paused."""
    await AsyncSandbox.set_timeout(sandbox_id, 0)
    async with asyncio.timeout(60):
        while (await AsyncSandbox.get_info(sandbox_id)).state != "paused":
            await asyncio.sleep(0.05)


def await_inspection():
    """The test now expects one sandbox, with 42 in ~/answer.txt. The script must then end that sandbox."""
    print(f"\n{INSPECT}", flush=True)
    sys.stdin.read()
