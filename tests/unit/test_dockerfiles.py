"""From a Dockerfile and its folder to a build's steps and archives."""

import io
import os
import subprocess
import tarfile

import pytest

from sandfleet.agent.building.unpacking import unpack
from sandfleet.client import Copy, Env, Run, SandfleetError
from sandfleet.client.templates import archives
from sandfleet.client.templates.plan import make_plan
from sandfleet.template_builder.building.variables import expand

SAMPLE = """\
# syntax=docker/dockerfile:1
ARG VERSION=3.12
FROM python:${VERSION}-slim AS only
ARG VERSION
ENV GREETING="héllo there" \\
    # A comment, and an empty line, within an instruction.

    PATH=/opt/$VERSION/bin:$PATH
workdir /app
COPY --chown=user:user --chmod=755 run.sh .
RUN echo one && \\
    echo two
USER user
EXPOSE 8000
CMD ["./run.sh", "a b"]
"""


@pytest.fixture
def folder(tmp_path):
    (folder := tmp_path / "context").mkdir()
    return folder


def write(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(name)


def plan_of(folder, text, **options):
    (folder / "Dockerfile").write_bytes(text if isinstance(text, bytes) else text.encode())
    return make_plan({"dockerfile": folder, **options})


def last_args(folder, lines, **options):
    return plan_of(folder, f"FROM a\n{lines}", **options).steps[-1]["args"]


def copied(folder, line):
    """The files that the agent makes of a COPY to /out."""
    plan, archive = plan_of(folder, f"FROM a\n{line}"), io.BytesIO()
    [(files_hash, upload)] = plan.uploads.items()
    archives.pack(upload.paths, files_hash, archive)
    (source, destination, _, mode), root = plan.steps[-1]["args"], folder.parent / "root"
    copy = {"source": source, "destination": f"{root}{destination}", "owner": str(os.getuid()), "mode": mode}
    unpack(io.BufferedReader(io.BytesIO(archive.getvalue())), copy)
    return sorted(str(each.relative_to(root / "out")) for each in root.rglob("*") if not each.is_dir())


def test_a_dockerfile_gives_its_steps_however_it_was_saved(folder):
    write(folder, "run.sh")
    plan = plan_of(folder, SAMPLE)
    assert (plan.image, plan.start_command) == ("python:3.12-slim", "./run.sh 'a b'")
    assert [[step["type"], *step["args"]] for step in plan.steps] == [
        ["USER", "root"],
        ["WORKDIR", "/"],
        ["ENV", "GREETING", "héllo there", "PATH", "/opt/3.12/bin:${PATH}"],
        ["WORKDIR", "/app"],
        ["COPY", "run.sh", ".", "user:user", "0755"],
        ["RUN", "/usr/bin/env VERSION=3.12 /bin/sh -c 'echo one &&     echo two'"],
        ["USER", "user"],
    ]
    assert plan.origins[5] == "Dockerfile line 11" and "EXPOSE on line 14" in plan.notes[0]
    for saved in (
        "\ufeff" + SAMPLE.replace("\n", "\r\n"),
        SAMPLE.replace("\n", "\r"),
        SAMPLE.replace("\n", " \t\n"),
        SAMPLE.rstrip(),
        SAMPLE.rstrip() + " \\",
    ):
        assert plan_of(folder, saved) == plan


@pytest.mark.parametrize(
    ("lines", "value"),
    [
        ("ENV A two  words", "two  words"),
        ("ENV A='$HOME' B=", "$HOME"),
        (r'ENV A="\$HOME \"x\" \n"', r'$HOME "x" \n'),
        (r"ENV A=a\ b$", "a b$"),
        ("ENV A=${HOME}x:${NONE:-$HOME/y}:${HOME:+z}", "/hx:/h/y:z"),
        ("ARG V=1 W\nENV A=$V-$W-${W:-d}-${V:+e}", "1--d-e"),
        ("ARG HOME\nENV A=$HOME", "/h"),
        ("ARG V='$HOME'\nENV A=$V", "$HOME"),
        ("ENV V=env\nARG V=arg\nENV A=$V", "env"),
        ("ENV V=1\nENV A=$V V=2", "1"),
    ],
)
def test_a_value_reaches_the_builder_as_docker_would_read_it(folder, lines, value):
    assert expand(last_args(folder, lines)[1], {"HOME": "/h"}) == value


@pytest.mark.parametrize(
    ("lines", "printed"),
    [
        ('ARG UID=7 GIVEN=no\nRUN echo "$UID $GIVEN"', "7 it's $x"),
        ('ARG GIVEN\nRUN ["echo", "$GIVEN", "a;b"]', "$GIVEN a;b"),
        ('ARG GIVEN\nSHELL ["bash", "-c"]\nRUN cat <<<$((1 << 2))', "4"),
        ('ARG GIVEN\nRUN [ -d / ] && echo "x << y"', "x << y"),
    ],
)
def test_a_run_step_does_in_bash_what_docker_would_do(folder, lines, printed):
    [command] = last_args(folder, lines, build_args={"GIVEN": "it's $x"})
    assert subprocess.check_output(["bash", "-c", command], text=True) == f"{printed}\n"


@pytest.mark.parametrize(
    ("lines", "command"),
    [
        ("CMD old\nCMD serve $PORT", "/bin/sh -c 'serve $PORT'"),
        ('CMD ["-v"]\nENTRYPOINT ["serve"]', "exec serve -v"),
        ('ENTRYPOINT ["/init"]\nCMD serve', "/init /bin/sh -c serve"),
        ('ENTRYPOINT serve\nCMD ["-v"]', "/bin/sh -c serve"),
        ("CMD serve\nCMD []\nHEALTHCHECK NONE", None),
    ],
)
def test_entrypoint_and_cmd_make_the_start_command_unless_one_is_given(folder, lines, command):
    assert plan_of(folder, f"FROM a\n{lines}").start_command == command
    assert plan_of(folder, f"FROM a\n{lines}", start_command="").start_command == ""


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("FROM b", "a second FROM"),
        ("VOLUME /data", "VOLUME is not supported"),
        ("HEALTHCHECK CMD true", "ready command"),
        ("RUNN x", "'RUNN' is not an instruction"),
        ("COMMENT x", "'COMMENT' is not an instruction"),
        ("WORKDIR", "needs an argument"),
        ("RUN --mount=type=secret,id=a true", "RUN --mount is not"),
        ("RUN <<EOF\necho\nEOF", "here-document"),
        ("RUN cat > f << 'END'\nx\nEND", "here-document"),
        ("COPY <<-EOF /f\nx\nEOF", "here-document"),
        ("COPY --from=build /a /b", "COPY --from is not"),
        ("COPY --chmod=u+x a /", "octal"),
        ("COPY a", "a destination"),
        ("COPY missing /", "'missing' is not in the context"),
        ("COPY ../a /", "outside the context"),
        ("COPY outside /", "leads outside"),
        ("COPY secret /", "left out by .dockerignore"),
        ("COPY pipe /", "neither a file"),
        ("COPY $HOME /", "a variable of the image"),
        ("ADD https://example.invalid/a /", "ADD of a URL"),
        ("ADD a.tgz /", "ADD of the archive a.tgz"),
        ("ARG TARGETARCH", "give it as a build argument"),
        ("ENV A=${B#x}", "${B#x} is not supported"),
        ("ENV A=1 B", "NAME=VALUE"),
        ('ENV A="open', 'the closing " is missing'),
        ("CMD [1]", "only strings"),
        ("RUN \xe9".encode("latin-1"), "not UTF-8"),
    ],
)
def test_what_would_not_be_honoured_is_refused_by_name_with_its_line(folder, line, cause):
    write(folder, "a", "secret")
    (folder / ".dockerignore").write_text("secret")
    (folder / "outside").symlink_to("..")
    os.mkfifo(folder / "pipe")
    with tarfile.open(folder / "a.tgz", "w:gz") as tar:
        tar.add(folder / "a", "a")
    with pytest.raises(SandfleetError, match=r"^invalid: .*Dockerfile line 3") as raised:
        plan_of(folder, b"FROM a\n\n" + (line if isinstance(line, bytes) else line.encode()))
    assert cause in raised.value.message


@pytest.mark.parametrize(
    ("text", "options", "cause"),
    [
        ("# Nothing", {}, "has no FROM"),
        ("RUN x", {}, "line 1: RUN comes before FROM"),
        ("FROM scratch", {}, "line 1: FROM scratch"),
        ("FROM --platform=linux/arm64 a", {}, "line 1: FROM --platform"),
        ("# escape=`\nFROM a", {}, "line 1: the directive escape"),
        ("FROM a", {"build_args": {"TYPO": "1"}}, "no ARG for the build argument 'TYPO'"),
        ("FROM a", {"dockerfile": "/missing/Dockerfile"}, "/missing/Dockerfile: No such file"),
        ("FROM a", {"dockerfile": None}, "needs a Dockerfile, or"),
        ("FROM a", {"steps": ["RUN x"]}, r"steps\[0\]: a step is"),
    ],
)
def test_a_bad_beginning_or_option_is_refused(folder, text, options, cause):
    with pytest.raises(SandfleetError, match=cause):
        plan_of(folder, text, **options)


@pytest.mark.parametrize(
    ("line", "files"),
    [
        ("COPY src /out", ["a.py", "deep/b.py", "link"]),
        ("COPY src/a.py /out/renamed", ["renamed"]),
        ("ADD /src/deep/*.py /out/renamed", ["renamed"]),
        ("COPY src/* none* .hidden /out/", [".hidden", "a.py", "b.py", "link"]),
        ('ARG F=with\nCOPY ["$F space", "src/link", "/out/"]', ["link", "with space"]),
        ("COPY pages/* /out/", ["[id].js"]),
        ("COPY .* /out/", [".dockerignore", ".hidden"]),
        ("COPY logs /out", ["keep/this"]),
    ],
)
def test_a_copy_places_files_as_docker_does(folder, line, files):
    write(folder, "src/a.py", "src/deep/b.py", "src/deep/b.pyc", ".hidden", ".git/x", "with space")
    write(folder, "pages/[id].js", "logs/1", "logs/keep/this", "logs/keep/that")
    (folder / "src/link").symlink_to("a.py")
    ignored = "\ufeff# Comment\r\n**/*.pyc\r\n/.git/\r\n\r\n./logs \r\n!logs/keep\r\n**that\r\n"
    (folder / ".dockerignore").write_text(ignored)
    assert copied(folder, line) == files


def test_the_hash_follows_content_names_and_modes_but_neither_times_nor_ignored_files(folder):
    def files_hash():
        return plan_of(folder, "FROM a\nCOPY . /").steps[-1]["filesHash"]

    write(folder, "a")
    (folder / "Dockerfile.dockerignore").write_text("*.log")
    hashes = [files_hash()]
    os.utime(folder / "a", (1, 1))
    write(folder, "b.log")
    assert files_hash() == hashes[0]
    for change in (lambda a: a.write_text("b"), lambda a: a.chmod(0o700), lambda a: a.rename(folder / "b")):
        change(folder / "a")
        hashes.append(files_hash())
    assert len(set(hashes)) == 4

    [(stale, upload)] = plan_of(folder, "FROM a\nCOPY b /").uploads.items()
    (folder / "b").write_text("c")
    with pytest.raises(ValueError, match="changed while"):
        archives.pack(upload.paths, stale, io.BytesIO())


def test_steps_follow_those_of_a_dockerfile_whose_from_an_option_replaces(folder):
    write(folder, "a")
    steps = [Env({"A": "1"}), Copy("none*", "/"), Copy("a", "/b", mode=0o600), Run("id", user="root")]
    plan = plan_of(folder, "FROM a", from_template="base", steps=steps)
    assert [step["args"] for step in plan.steps[2:]] == [["A", "1"], ["a", "/b", "", "0600"], ["id", "root"]]
    assert (plan.image, plan.notes) == (None, ["steps[1] copies nothing: no file matches"])
