"""A taskset for verifiers. Each task has the image python:3.11-slim, and is graded in its sandbox."""

import verifiers.v1 as vf

__all__ = ["Products"]


class Product(vf.Task[vf.TaskData]):
    async def setup(self, trace, runtime):
        await runtime.write("factors.txt", b"6\n7\n")

    @vf.reward(weight=1.0)
    async def is_right(self, trace, runtime):
        answer = int(await runtime.read("answer.txt"))
        trace.record_metric("answer", answer)
        return float(answer == 42)


class Products(vf.Taskset[Product, vf.TasksetConfig]):
    def load(self):
        prompt = "Write the product of the numbers in factors.txt to answer.txt."
        return [Product(vf.TaskData(prompt=prompt, image="python:3.11-slim"), self.config.task)]
