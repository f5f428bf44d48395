"""`run_code` in Bash, JavaScript, TypeScript and the image's own kernels, through the real SDK."""

import json
import os
import site
import subprocess
import sys
from pathlib import Path

import pytest
from e2b import SandboxException, TimeoutException

from sandfleet.devstack.which import which
from tests.support.agents import SECRET, initialised_agent, standstill
from tests.support.waiting import eventually

AWKWARD = "a'b\"c $(touch ran) `touch ran` ${x} \\n\né\u2028! #{x}\t"
PRINT_VARIABLE = {
    "bash": 'printf %s "${NAME-unset}"',
    "js": "void process.stdout.write(process.env.NAME ?? 'unset')",
    "TS": "void process.stdout.write((process.env.NAME ?? 'unset') as string)",
}
# As Deno's does, this kernel knows no Unix sockets.
TCP_KERNEL = """
import json, runpy, sys
assert json.load(open(sys.argv[-1]))["transport"] == "tcp"
runpy.run_module("ipykernel_launcher", run_name="__main__")
"""
LISTENING = """
import os, pathlib
mine = {os.path.realpath(path).rpartition("[")[2][:-1] for path in pathlib.Path("/proc/self/fd").iterdir()}
rows = [row.split() for row in pathlib.Path("/proc/net/tcp").read_text().splitlines()]
sorted({row[1].split(":")[0] for row in rows if row[3] == "0A" and row[9] in mine})
"""


@pytest.fixture(scope="module")
def agent(tmp_path_factory):
    folder = tmp_path_factory.mktemp("agent")
    path = os.pathsep.join([str(Path(which("node")).parent), os.environ["PATH"]])
    with initialised_agent(folder, PATH=path, NPM_CONFIG_PREFIX=str(folder / "global")) as agent:
        yield agent
        assert agent.peak_mebibytes() < 50


@pytest.fixture
async def sandbox(agent):
    return agent.sdk()


async def printed(sandbox, code, **options):
    ran = await sandbox.run_code(code, **options)
    assert not ran.error, ran.error
    return "".join(ran.logs.stdout)


async def value(sandbox, code, language="js"):
    ran = await sandbox.run_code(code, language=language)
    assert not ran.error, ran.error
    return ran.text


async def interrupt(agent, code, **target):
    """Leaves once the cell has printed, as a client does at its timeout."""
    async with agent.http() as http, http.post("/execute", json={"code": code, **target}) as answer:
        while json.loads(await answer.content.readline())["type"] != "stdout":
            pass


def install_kernelspec(agent, name, *arguments, **spec):
    folder = agent.home / ".local/share/jupyter/kernels" / name
    folder.mkdir(parents=True)
    argv = [sys.executable, *arguments, "-f", "{connection_file}"]
    (folder / "kernel.json").write_text(json.dumps({"argv": argv, **spec}))


def write_package(folder, name, source, **manifest):
    (folder / name / "lib").mkdir(parents=True)
    (folder / name / "lib/main.js").write_text(source)
    (folder / name / "package.json").write_text(json.dumps({"name": name, "version": "1.0.0", **manifest}))


async def test_each_language_has_a_default_context_and_a_missing_one_is_named(agent, sandbox):
    contexts = await sandbox.list_code_contexts()
    assert [each.language for each in contexts[:4]] == ["python", "javascript", "typescript", "bash"]
    assert {each.cwd for each in contexts[:4]} == {str(agent.home)}
    with pytest.raises(SandboxException, match=r"'COBOL' needs a Jupyter kernel.*has bash, javascript"):
        await sandbox.run_code("1", language="COBOL")
    with pytest.raises(SandboxException, match="'COBOL' needs a Jupyter kernel"):
        await sandbox.create_code_context(language="COBOL")
    status, _ = await agent.call("execute", {"code": "1", "language": "js", "context_id": "default"})
    assert status == 400


@pytest.mark.parametrize("language", PRINT_VARIABLE)
async def test_a_cell_has_the_claims_variables_and_its_own_as_text(agent, sandbox, language):
    secret, own = (PRINT_VARIABLE[language].replace("NAME", name) for name in ("SECRET", "OWN"))
    assert await printed(sandbox, secret, language=language, envs={"SECRET": AWKWARD}) == AWKWARD
    assert await printed(sandbox, secret, language=language) == SECRET
    assert await printed(sandbox, own, language=language, envs={"OWN": ""}) == ""
    assert await printed(sandbox, own, language=language) == "unset"
    assert not (agent.home / "ran").exists()


@pytest.mark.system
@pytest.mark.parametrize(
    ("language", "keep", "show", "die"),
    [
        ("bash", "kept=$PWD", 'echo "${kept-}"', "kill -9 $$"),
        ("js", "var kept = process.cwd()", "console.log(globalThis.kept ?? '')", "process.exit(3)"),
    ],
)
async def test_a_context_keeps_its_state_until_a_restart_or_death(
    sandbox, tmp_path, language, keep, show, die
):
    context = await sandbox.create_code_context(cwd=str(tmp_path), language=language)
    await sandbox.run_code(keep, context=context)
    shown = await sandbox.run_code(show, context=context)
    assert (shown.logs.stdout, shown.execution_count) == ([f"{tmp_path}\n"], 2)
    await sandbox.restart_code_context(context)
    assert await printed(sandbox, show, context=context) == "\n"
    assert (await sandbox.run_code(die, context=context)).error.name == "DeadKernelError"
    assert await printed(sandbox, f"{keep}; {show}", context=context) == f"{tmp_path}\n"
    await sandbox.remove_code_context(context)


async def test_bash_keeps_its_streams_apart_and_takes_any_script(sandbox):
    code = f"greet() {{ echo hi; }}\ncat\ncat <<'END'\n{'x' * 9000}!!\n\tEND\nEND\necho oops >&2"
    ran = await sandbox.run_code(code, language="bash")
    assert ("".join(ran.logs.stdout), ran.logs.stderr) == (f"{'x' * 9000}!!\n\tEND\n", ["oops\n"])
    assert await printed(sandbox, "sleep 600 & PS1=x; greet; printf '\\xff'", language="bash") == "hi\n\ufffd"


@pytest.mark.parametrize(
    ("code", "status"),
    [
        ("(exit 3)", "3"),
        ("stop() { exit 4; }; stop; echo late", "4"),
        ("exit 0; echo late", None),
        ("set -e; fail() { (exit 5); echo late; }; fail; echo late", "5"),
        ("set -euo pipefail; false || true; [ -f absent ] && echo late", "1"),
        ("false; true", None),
        ("if true; then echo 'open", "2"),
        ("set -eu; echo $ABSENT\necho late", "1"),
        (": ${ABSENT:?}\necho late", "1"),
        ("set -e; trap : ERR INT; false; echo late", "1"),
        ("stop() { local kept=2; exit 6; }; stop", "6"),
        ("exec true", None),
        ("kill $$", "143"),
    ],
)
async def test_a_bash_cell_that_fails_or_exits_leaves_the_shell(sandbox, code, status):
    await sandbox.run_code("kept=1", language="bash")
    ran = await sandbox.run_code(code, language="bash", envs={"OWN": "1"})
    assert (ran.error and ran.error.value, ran.logs.stdout) == (status, [])
    assert await printed(sandbox, "false; echo $kept $OWN", language="bash") == "1\n"


async def test_bash_keeps_all_its_state_past_an_exit_and_runs_a_cells_trap(sandbox, tmp_path):
    context = await sandbox.create_code_context(cwd=str(tmp_path / "not/yet"), language="bash")
    keep = "cd ..; declare -A map=([a]=b); export TWO=$'c\\nd'; unset SECRET; show() { ls; }; exit"
    await printed(sandbox, keep, context=context)
    assert await printed(sandbox, "trap 'echo last' EXIT; echo first", context=context) == "first\nlast\n"
    show = "show; echo ${map[a]}$SECRET; printenv TWO"
    assert await printed(sandbox, show, context=context) == "yet\nb\nc\nd\n"


async def test_javascript_has_imports_await_and_require(agent, sandbox):
    (agent.home / "mine.mjs").write_text("export default 1; export const two = 2")
    code = """
    import one, {
        two as second, // A comment.
    } from './mine.mjs'; import * as os from "node:os"
    // import absent from 'absent'
    const text = `
    import absent from 'absent'; import('absent')`
    export const { sep } = require('path')
    const later = async () => (await import('./mine.mjs')).two
    console.log(one, second, typeof os.cpus, sep, await later(), text.trim(), import.meta.dirname)
    """
    expected = f"1 2 function / 2 import absent from 'absent'; import('absent') {agent.home}\n"
    for _ in range(2):  # Its constants can be declared again.
        assert await printed(sandbox, code, language="js") == expected
    assert await value(sandbox, "await Promise.resolve('word')") == "word"
    assert await value(sandbox, "later()") == "2"
    hiding = """
    import { setImmediate } from 'timers/promises'
    const __filename = require('url').fileURLToPath(import.meta.url); __filename
    """
    assert await value(sandbox, hiding) == f"{agent.home}/cell"


async def test_javascript_gives_results_and_errors(sandbox):
    code = "display(Buffer.from('png'), 'image/png'); console.error('oops'); ({ a: [1, null] })"
    ran = await sandbox.run_code(code, language="js")
    image, main = ran.results
    assert (image.png, main.json, main.is_main_result) == ("cG5n", {"a": [1, None]}, True)
    assert ran.logs.stderr == ["oops\n"]
    assert [await value(sandbox, code) for code in ("NaN", "2n", "null", "void 0")] == [
        "NaN",
        "2n",
        "null",
        None,
    ]
    child = "void require('child_process').execSync('echo child', { stdio: 'inherit' })"
    assert await printed(sandbox, child, language="js") == "child\n"

    error = (await sandbox.run_code("function fail() { null.x }\nawait 1; fail()", language="js")).error
    assert error.name == "TypeError" and "at fail (cell-" in error.traceback
    for code, name in [
        ("1 +* 2", "SyntaxError"),
        ("throw 5", "Error"),
        ("import { no } from 'fs'", "SyntaxError"),
    ]:
        assert (await sandbox.run_code(code, language="js")).error.name == name
    stray = await sandbox.run_code("void Promise.reject(new Error('stray'))", language="js")
    assert "stray" in "".join(stray.logs.stderr) and await value(sandbox, "typeof fail") == "function"


async def test_typescript_is_compiled_and_its_errors_are_named(sandbox):
    code = """
    import { join, ParsedPath } from 'path'
    interface Point { x: number }
    enum Colour { Red, Green }
    const point: Point = { x: await Promise.resolve<number>(2) }
    """
    await value(sandbox, code, "ts")
    assert await value(sandbox, "join(`${point.x}`, Colour[1] as string)", "typescript") == "2/Green"
    assert (await sandbox.run_code("const a: = 1", language="ts")).error.name == "TypeScriptCompilerError"


@pytest.mark.system
@pytest.mark.parametrize(
    ("language", "code"),
    [
        ("bash", "echo; sleep 600; kept=2"),
        ("bash", "spin() { while :; do echo; done; }; while :; do spin; done"),
        ("js", "console.log(); await new Promise(() => {})"),
        ("js", "for (;;) console.log('x'.repeat(1e5))"),  # Its garbage includes the cell before.
        ("js", "await new Promise((go) => setTimeout(go, 1)); console.log(); for (;;);"),
        ("js", "await new Promise(() => setTimeout(() => { console.log(); for (;;); }))"),
    ],
)
async def test_an_interrupt_ends_the_cell_and_keeps_the_state(agent, sandbox, language, code):
    show = {"bash": "echo $kept$OWN", "js": "console.log(kept + (process.env.OWN ?? ''))"}[language]
    await sandbox.run_code("kept=1", language=language)
    await interrupt(agent, code, language=language, env_vars={"OWN": "x"})
    assert await printed(sandbox, show, language=language) == "1\n"


@pytest.mark.system
async def test_an_interrupt_ends_its_own_cells_timers_and_spares_earlier_work(agent, sandbox):
    await printed(sandbox, "cd . && sleep 600 && : & server=$!", language="bash")
    await interrupt(agent, "echo; sleep 600", language="bash")
    assert await printed(sandbox, "cat /proc/$server/comm", language="bash") == "bash\n"

    nap = "var nap = () => new Promise((go) => setTimeout(go, 1))"
    await value(sandbox, f"{nap}, old = 0, own = 0; void (async () => {{ for (;; old++) await nap() }})()")
    await interrupt(
        agent, "setInterval(() => own++); console.log(); for (;; own++) await nap()", language="js"
    )
    assert await value(sandbox, "old = own = 0; while (old < 5) await nap(); own") == "0"


@pytest.mark.system
@pytest.mark.parametrize(
    ("language", "code"),
    [
        ("bash", "for n in {1..2000}; do printf %100000s; echo $n > count; done"),
        (
            "js",
            "for (let n = 1; ; n++) { console.log('x'.repeat(1e5)); fs.writeFileSync('count', `${n}`) }",
        ),
    ],
)
async def test_a_slow_reader_holds_back_a_cell(agent, sandbox, language, code):
    count = agent.home / "count"
    count.write_text("")
    await value(sandbox, "import fs from 'fs'")
    async with agent.http() as http, http.post("/execute", json={"code": code, "language": language}):
        await standstill(count.read_text)
        assert int(count.read_text()) < 500


@pytest.mark.system
async def test_a_running_node_imports_what_npm_installs(agent, sandbox, tmp_path):
    write_package(tmp_path, "common", "module.exports = (() => ({ a: 1 }))()", main="lib/main.js")
    write_package(
        tmp_path, "modern", "export const b = 2", type="module", exports={"import": "./lib/main.js"}
    )
    uses = ["require('common').a", "import { a } from 'common'; a", "import { b } from 'modern'; b"]
    for code in uses:
        assert "Cannot find module" in (await sandbox.run_code(code, language="js")).error.value
    install = "npm install --offline --no-audit --install-links"
    await printed(
        sandbox, f"{install} --prefix . {tmp_path}/common && {install} -g {tmp_path}/modern", language="bash"
    )
    assert [await value(sandbox, code) for code in uses] == ["1", "1", "2"]


@pytest.mark.system
async def test_cells_run_on_the_python_of_the_path_and_import_what_it_is_given(tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv"], check=True)
    (packages,) = tmp_path.glob("venv/lib/*/site-packages")
    (packages / "jupyter.pth").write_text(site.getsitepackages()[0])
    with initialised_agent(tmp_path, PATH=str(tmp_path / "venv/bin")) as agent:
        sandbox = agent.sdk()
        assert await value(sandbox, "import sys; sys.prefix", "python") == str(tmp_path / "venv")
        assert (await sandbox.run_code("import sandfleet")).error.name == "ModuleNotFoundError"
        (tmp_path / "editable.py").write_text("NAME = 'found'")
        (packages / "editable.pth").write_text(str(tmp_path))
        assert await value(sandbox, "import editable; editable.NAME", "python") == "found"
        with pytest.raises(SandboxException, match="'js' needs node, which the sandbox lacks; it has python"):
            await sandbox.run_code("1", language="js")


@pytest.mark.system
async def test_python_listens_on_no_port_and_hears_its_forked_children(sandbox):
    assert (await sandbox.run_code(LISTENING)).text == "[]"
    code = "import multiprocessing as m, time; m.get_context('fork').Process(target=print, args='x').start()"

    async def is_heard():
        return "x" in await printed(sandbox, f"{code}; time.sleep(0.2)")

    await eventually(is_heard)


@pytest.mark.system
async def test_an_image_that_a_cell_saves_or_shows_is_a_result(sandbox):
    await sandbox.run_code("import io; from PIL import Image; image = Image.new('RGB', (4, 4))")
    await sandbox.run_code("from PIL import ImageShow as S; S.register(S.Viewer, 0)")  # As a desktop has one.
    for code in ("image.save('a.png')", "image.show()", "image"):
        assert [bool(result.png) for result in (await sandbox.run_code(code)).results] == [True]
    assert not (await sandbox.run_code("image.save(io.BytesIO(), 'png')")).results


@pytest.mark.system
async def test_a_kernel_that_is_installed_later_is_found_by_its_name(agent, sandbox):
    install_kernelspec(
        agent, "second", "-m", "ipykernel_launcher", language="Python", env={"OF": "${SECRET}!"}
    )
    install_kernelspec(agent, "broken", "-c", "exit(1)", language="nothing")
    code = (
        "import os; print(os.environ['SECRET'], os.environ['OF'], os.environ.get('OWN'), os.getcwd(), end='')"
    )
    own = await printed(sandbox, code, language="Second", envs={"OWN": AWKWARD, "SECRET": "other"})
    assert own == f"other {SECRET}! {AWKWARD} {agent.home}"
    assert await printed(sandbox, code, language="second") == f"{SECRET} {SECRET}! None {agent.home}"
    with pytest.raises(TimeoutException):
        await sandbox.run_code("import time; time.sleep(600)", language="second", timeout=0.5)
    assert (await sandbox.run_code("os.absent", language="second")).error.name == "AttributeError"
    with pytest.raises(SandboxException, match="the kernel for nothing ended"):
        await sandbox.run_code("1", language="broken")


@pytest.mark.system
async def test_a_kernel_without_unix_sockets_listens_where_no_preview_reaches(agent, sandbox):
    install_kernelspec(agent, "old", "-c", TCP_KERNEL, language="Snake", interrupt_mode="message")
    context = await sandbox.create_code_context(language="OLD")
    assert context.language == "snake"
    await sandbox.run_code("from ipykernel.kernelapp import IPKernelApp", context=context)
    await interrupt(agent, "print(flush=True); __import__('time').sleep(600)", context_id=context.id)
    assert (await sandbox.run_code("IPKernelApp.instance().ip", context=context)).text == "'127.0.0.2'"
    refused = await sandbox.run_code("1", context=context, envs={"A": "1"})
    assert "cannot have variables of its own" in refused.error.value
