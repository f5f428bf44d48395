"""A CodeAgent whose executor is a sandbox. It installs a package, meets an error and gets a table."""

import os
from urllib.parse import urlsplit

from harness import ScriptedModel, await_inspection, say
from smolagents import CodeAgent, OpenAIModel


def code(text):
    return say(f"Thought: on to the next step.\n<code>\n{text}\n</code>")


model = ScriptedModel(
    code("from sample_words import words\ncount = len(words('a b c d e f'))\nprint('counted', count)"),
    code("count / 0"),
    code("open('answer.txt', 'w').write(str(count * seven))"),
    code("import pandas\npandas.DataFrame({'count': [count]})"),
    code("final_answer({'answer': int(open('answer.txt').read())})"),
)
index = os.environ["INDEX_URL"]
pip = {"PIP_INDEX_URL": index, "PIP_TRUSTED_HOST": urlsplit(index).netloc}

with CodeAgent(
    tools=[],
    model=OpenAIModel("scripted", api_base=model.url, api_key="unused"),
    additional_authorized_imports=["sample_words"],
    executor_type="e2b",
    executor_kwargs={"envs": pip},
) as agent:
    answer = agent.run("Multiply the number of words by seven.", additional_args={"seven": 7})

    counted, failed, _, table = model.observations()
    assert "counted 6" in counted, counted
    assert "ZeroDivisionError" in failed, failed
    assert "{'count': [6]}" in table, table
    assert answer == {"answer": 42}, answer
    await_inspection()
