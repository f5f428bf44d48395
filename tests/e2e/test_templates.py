"""Template builds from real images, with the unmodified E2B SDK and the default policy."""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from e2b import BuildException, Sandbox, Template, wait_for_file

from tests.e2e import node, pools, registries, release
from tests.e2e.registries import PASSWORD, PRIVATE_IMAGE, USERNAME

SLIM = "python:3.11-slim"
DOCKERFILE = f"""
FROM {SLIM}
RUN apt-get update && apt-get install --yes --no-install-recommends sudo jq && rm -r /usr/share/man /etc/motd
ENV PATH=/opt/tools:$PATH EDITION=first
WORKDIR /srv
WORKDIR site
COPY site .
COPY tool /opt/tools/
USER clerk
RUN echo $(id -un) $PWD $EDITION $(tool) $RANDOM$RANDOM > /tmp/built
"""
SERVE = "python -m http.server 8000"
FETCH = (
    """python -c 'import urllib.request as r; print(r.urlopen("http://localhost:8000").read().decode())'"""
)

pytestmark = pytest.mark.usefixtures("published", "e2b")


@pytest.fixture
def builds(namespace):
    """A namespace that admits them."""
    pools.allow_root(namespace)
    return namespace


def shell(sandbox, command, **options):
    return sandbox.commands.run(command, timeout=120, **options).stdout.strip()


def failure_of(template, name, **options):
    with pytest.raises(BuildException) as failed:
        Template.build(template, name, **options)
    assert not Template.exists(name, **options)
    return str(failed.value)


def assert_confined(pod):
    spec = pod["spec"]
    assert (spec["hostUsers"], spec["automountServiceAccountToken"]) == (False, False)
    assert not any(spec.get(name) for name in ("hostNetwork", "hostPID", "hostIPC"))
    assert all(set(volume) == {"name", "emptyDir"} for volume in spec["volumes"])
    assert {"name": "lent"} not in spec.get("imagePullSecrets", ())
    assert node.get("networkpolicy/sandfleet-sandboxes", "-n", pod["metadata"]["namespace"])


def test_a_template_from_an_image_has_its_sizes_and_its_pool_wakes_and_returns_to_zero(builds):
    Template.build(Template().from_image(SLIM), "slim", cpu_count=1, memory_mb=512)
    [build] = node.get("templatebuilds", "-n", builds)
    assert build["status"]["result"]["image"].startswith(f"{SLIM}@sha256:")
    pool = build["status"]["pool"]
    node.wait_for(lambda: not node.get("pods", "-n", builds))

    with Sandbox.create("slim") as sandbox:
        assert (
            shell(sandbox, "echo $(id -un) $PWD $LANG $(which pip)")
            == "user /home/user C.UTF-8 /usr/local/bin/pip"
        )
        assert shell(sandbox, "touch /etc/mine && id -u", user="root") == "0"
        assert shell(sandbox, "test ! -e /usr/bin/sudo && sudo id -un") == "root"
        assert "may not use sudo" in shell(sandbox, "! sudo true 2>&1", user="nobody")
        assert shell(sandbox, "cat /sys/fs/cgroup/memory/memory.limit_in_bytes") == str(512 << 20)
        info = sandbox.get_info()
        assert (info.template_id, info.cpu_count, info.memory_mb) == ("slim", 1, 512)

    node.wait_for(lambda: node.get("sandboxset", pool, "-n", builds)["status"]["availableReplicas"])
    warm = {pod["metadata"]["name"] for pod in node.get("pods", "-n", builds)}
    with Sandbox.create("slim") as sandbox:
        assert shell(sandbox, "test ! -e /etc/mine && cat /etc/hostname") in warm

    soon = {"spec": {"demandPolicy": {"scaleToZeroAfterSeconds": 1}}}
    node.kubectl("patch", "poolautoscaler", pool, "-n", builds, "--type=merge", f"--patch={json.dumps(soon)}")
    node.wait_for(lambda: not node.get("pods", "-n", builds), 300)
    assert node.get("sandboxset", pool, "-n", builds)["spec"]["replicas"] == 0


def test_a_dockerfile_with_every_step_is_cached_and_its_server_runs_also_after_a_new_pod(builds, tmp_path):
    (tmp_path / "site").mkdir()
    (tmp_path / "site/index.html").write_text("Welcome")
    (tmp_path / "tool").write_text("#!/bin/sh\necho [6,7] | jq '.[0] * .[1]'")
    (tmp_path / "tool").chmod(0o755)

    def site():
        return Template(file_context_path=tmp_path).from_dockerfile(DOCKERFILE)

    def assert_as_built(sandbox):
        assert (
            shell(sandbox, f"echo $(id -un) $PWD $EDITION $(tool) $({FETCH})")
            == "clerk /srv/site first 42 Welcome"
        )
        assert shell(sandbox, "test ! -e /etc/motd && sudo id -un", user="user") == "root"
        assert shell(sandbox, "pwd", user="root") == "/srv/site"
        return shell(sandbox, "cat /tmp/built")

    Template.build(site().set_start_cmd(f"sleep 3; {SERVE}", FETCH), "site")
    with Sandbox.create("site") as sandbox:
        built = assert_as_built(sandbox)
        assert built.startswith("clerk /srv/site first 42 ")

        Template.build(site().set_start_cmd(f"sleep 3; {SERVE}", FETCH), "site")
        assert len({each["status"]["pool"] for each in node.get("templatebuilds", "-n", builds)}) == 1

        sandbox.files.write("/tmp/later", "kept")
        sandbox.pause(mode="filesystem")
        sandbox.connect()
        assert (assert_as_built(sandbox), sandbox.files.read("/tmp/later")) == (built, "kept")

    assert "exit" in failure_of(site().run_cmd("exit 3"), "broken")
    Template.build(Template().from_template("site").run_cmd("echo more >> /tmp/built"), "child")
    with Sandbox.create("child") as sandbox:
        assert assert_as_built(sandbox) == f"{built}\nmore"


def test_an_images_own_user_entrypoint_and_variables_do_not_hinder_a_build(builds):
    shop = Template().from_image("company/shop:1").run_cmd("echo $EDITION > /edition", user="root")

    Template.build(shop.set_start_cmd("touch /tmp/up", wait_for_file("/tmp/up")), "shop")

    with Sandbox.create("shop") as sandbox:
        assert (
            shell(sandbox, "echo $(cat /edition) $PYTHONHOME $(ls /tmp/up /home/shop/*)")
            == "1 /broken /tmp/up"
        )


def test_a_private_image_needs_its_credentials_even_once_the_node_has_it(builds):
    login = (f"--docker-username={USERNAME}", f"--docker-password={PASSWORD}", "--docker-server=ghcr.io")
    node.kubectl("create", "secret", "docker-registry", "lent", *login, "-n", builds)
    node.kubectl(
        "patch", "serviceaccount/default", "-n", builds, '--patch={"imagePullSecrets": [{"name": "lent"}]}'
    )
    other = {"api_key": release.sandfleet("keys", "create", "other", "-n", builds).strip()}

    Template.build(Template().from_image(PRIVATE_IMAGE, USERNAME, PASSWORD), "private")

    with Sandbox.create("private") as sandbox:
        assert sandbox.files.read("/formula") == "for our eyes only\n"
        [build] = node.get("templatebuilds", "-n", builds)
        attempts = {
            "anonymous": Template().from_image(PRIVATE_IMAGE),
            "by-digest": Template().from_image(build["status"]["result"]["image"]),
            "guessed": Template().from_image(PRIVATE_IMAGE, USERNAME, "wrong"),
        }
        with ThreadPoolExecutor() as threads:
            for said in threads.map(lambda name: failure_of(attempts[name], name, **other), attempts):
                assert "401 Unauthorized" in said or "no basic auth credentials" in said
        for name in ("private", build["status"]["pool"]):
            assert "does not exist" in failure_of(Template().from_template(name), "copy", **other)
            with pytest.raises(Exception, match="404"):
                Sandbox.create(name, **other)

    kinds = "templates,templatebuilds,sandboxsets,sandboxes,pods,events"
    logs = node.kubectl("logs", "-n", release.NAMESPACE, "-l", "sandfleet.io/workload", "--tail=-1")
    assert PASSWORD not in node.kubectl("get", kinds, "-n", builds, "-o", "json") + logs


def test_a_build_says_why_it_cannot_have_its_image(builds):
    internal = f"{registries.PUBLIC.address}/library/{SLIM}"

    missing = failure_of(Template().from_image("python:0"), "missing")
    with pytest.raises(Exception, match="allowedImages"):
        Template.build(Template().from_image(internal), "internal")

    assert "python:0" in missing and "not found" in missing
    node.wait_for(lambda: not node.get("pods", "-n", builds))


def test_a_build_says_why_the_cluster_will_not_run_it(namespace):
    slim = Template().from_image(SLIM)
    assert "pod-security.kubernetes.io/enforce=baseline" in failure_of(slim, "slim")

    pools.allow_root(namespace)
    for runtime, words in (("absent", 'RuntimeClass "absent" not found'), (node.OLD_RUNC, "UserNamespace")):
        policy = {"templates": {"runtimeClassName": runtime}}
        node.apply(
            {
                "apiVersion": "sandfleet.io/v1alpha1",
                "kind": "SandboxOwner",
                "metadata": {"name": runtime},
                "spec": policy,
            }
        )
        key = release.sandfleet("keys", "create", runtime, "-n", namespace).strip()
        assert words in failure_of(slim, "slim", api_key=key)
    node.wait_for(lambda: not node.get("sandboxes", "-n", namespace))


def test_an_image_with_no_bash_no_accounts_and_no_libc(builds, client):
    Template.build(Template().from_image("busybox:1").run_cmd("echo $(id -u) > /built", user="root"), "bare")

    sandbox = client.claim(template="bare", namespace=builds, timeout_seconds=pools.CLAIM_SECONDS)

    assert pools.output(sandbox, ["sh", "-c", "echo $(id -un) $(cat /built)"]) == "user 0"


def test_a_build_is_confined_as_its_sandboxes_are(builds):
    look = "cat /proc/self/uid_map; readlink /proc/self/ns/{user,net,pid}; grep ^Seccomp: /proc/self/status"
    look += "; test ! -e /var/run/secrets && ! mount -t tmpfs none /mnt 2>/dev/null"
    held = f"({look}) > /seen && touch /waiting && until [ -e /go ]; do sleep 0.2; done"
    template = Template().from_image(SLIM).run_cmd(held, user="root")

    with ThreadPoolExecutor() as threads:
        building = threads.submit(Template.build, template, "held")
        [pod] = node.wait_for(lambda: node.get("pods", "-n", builds, "--selector=!sandfleet.io/canary"))
        in_pod = ("exec", "-n", builds, pod["metadata"]["name"], "--")
        node.wait_for(lambda: building.done() or node.kubectl(*in_pod, "mv", "-v", "/waiting", "/go"))
        building.result()

    assert_confined(pod)
    with Sandbox.create("held") as sandbox:
        assert_confined(node.get("pod", shell(sandbox, "cat /etc/hostname"), "-n", builds))
        for seen in (shell(sandbox, "cat /seen"), shell(sandbox, look, user="root")):
            inside, outside, _, *spaces, _, seccomp = seen.split()
            assert (inside, seccomp) == ("0", "2") and outside != "0"
            ours = {str(Path("/proc/self/ns", kind).readlink()) for kind in ("user", "net", "pid")}
            assert len(spaces) == 3 and not ours & set(spaces)
