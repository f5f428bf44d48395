"""Frameworks that build a template for each task, from their published packages.

Each one's script is in frameworks/, and leaves what it found in results.json.
"""

import json
import os
import shutil
import sys
from pathlib import Path

import e2b as sdk
import pytest

from tests.e2e import node, pools
from tests.e2e.isolate import NODE_IP
from tests.e2e.places import FRAMEWORKS
from tests.e2e.shell import run
from tests.support.client_network import OPT_OUTS, SCRIPTS

SECONDS = 900


@pytest.fixture
def results_of(e2b, namespace, published, tmp_path):
    pools.allow_root(namespace)

    def evaluate(framework, script="evaluate"):
        installed = Path(sys.prefix, "clients", framework)
        assert (installed / ".installed").exists(), f"`make e2e` installs {framework}"
        home = shutil.copytree(FRAMEWORKS / framework, tmp_path / framework)
        if (home / "package.json").exists():
            (home / "node_modules").symlink_to(installed / "node_modules")
            command = ("node", f"{script}.mjs")
        else:
            shutil.copy(SCRIPTS / "harness.py", home)
            command = (installed / "bin/python", f"{script}.py")
        env = {name: value for name, value in os.environ.items() if name.startswith("E2B_")} | OPT_OUTS
        env |= {"PATH": os.environ["PATH"], "HOME": str(home), "HOST": NODE_IP, "LANG": "C.UTF-8"}
        print(run(*command, cwd=home, env=env, seconds=SECONDS))
        node.wait_for(lambda: not sdk.Sandbox.list().next_items())
        return json.loads((home / "results.json").read_text())

    return evaluate


def test_harbor_grades_tasks_with_a_dockerfile_and_with_an_image(results_of):
    assert results_of("harbor") == {
        "from-dockerfile": [1, "clerk wrote 42"],
        "from-dockerfile-wrong": [0, "clerk wrote 41"],
        "from-image": [1, "root wrote 42"],
        "from-image-wrong": [0, "root wrote 41"],
    }


def test_g14_harbor_runs_a_closed_task_one_with_a_list_of_hosts_and_one_that_it_closes(results_of, namespace):
    pools.admit_firewall(namespace)
    listed = ["api.example.com", "eu.files.example.com"]

    assert results_of("harbor", "confined") == {
        "closed": [1, "[]", "[]"],
        "hosts": [1, str(listed), str(listed)],
        "open-until-graded": [1, str([*listed, "other.example.org"]), "[]"],
    }


def test_verifiers_grades_a_task_with_an_image(results_of):
    assert results_of("verifiers") == {"right": [1, 42], "wrong": [0, 41]}


def test_inspect_grades_tasks_with_a_dockerfile_and_with_an_image(results_of):
    samples = {"right": ["C", "42"], "again": ["C", "42"], "wrong": ["I", "41"]}

    assert results_of("inspect") == {
        f"{task} {sample}": grade for task in ("dockerfile", "image") for sample, grade in samples.items()
    }


def test_mastra_builds_its_default_template_and_creates_its_sandbox(results_of, namespace):
    node.apply(pools.stock_pool(namespace, "base"))

    assert results_of("mastra") == dict.fromkeys(("installed", "kept"), "user /usr/bin/s3fs")
