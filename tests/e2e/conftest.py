import os
import secrets
import shutil
from pathlib import Path

import pytest

from sandfleet.client import Client
from tests.e2e import images, node, pools, registries, release
from tests.e2e.internet import network as internet
from tests.e2e.member import cluster as edge
from tests.e2e.member import enrolment
from tests.e2e.packages import serving_downloads
from tests.e2e.places import LOGS, MEMBER_LOGS, MEMBER_STATE
from tests.e2e.shell import step

POD_LOGS = {Path("/var/log/pods"): LOGS, MEMBER_STATE / "var/log/pods": MEMBER_LOGS}
"""Where each kubelet writes them, and where they are kept."""
TEST_SECONDS = 1200
# A cluster holds one installation.
LAST = ("test_uninstall.py", "test_docker.py")


def pytest_addoption(parser):
    parser.addoption("--layers")


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: LAST.index(item.path.name) if item.path.name in LAST else -1)
    for item in items:
        if item.path.parent == Path(__file__).parent:
            item.add_marker(pytest.mark.timeout(TEST_SECONDS, func_only=True))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    """The cluster is gone by the time that anybody reads a failure."""
    report = yield
    if report.failed and os.environ.get("SANDFLEET_E2E_ISOLATED"):
        for context in (node.CONTEXT, edge.NAME) if edge.is_running() else (node.CONTEXT,):
            for kind in (("pods",), ("events", "--field-selector=type=Warning", "--sort-by=.lastTimestamp")):
                text = node.kubectl(f"--context={context}", "get", *kind, "--all-namespaces", check=False)
                report.sections.append((f"{kind[0]} in {context}", "\n".join(text.splitlines()[-40:])))
        _keep_pod_logs()
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_teardown(item):
    """The member leaves after the last test that needs it. A fixture would keep it to the session's end."""
    try:
        return (yield)
    finally:
        users = [each for each in item.session.items if "member_cluster" in each.fixturenames]
        if item in users[-1:] and edge.is_running():
            try:
                enrolment.remove()
            finally:
                edge.stop()


def _keep_pod_logs():
    # Unlike a Path's glob, a walk passes over a folder that goes meanwhile.
    for source, destination in POD_LOGS.items():
        files = (Path(folder, name) for folder, _, names in os.walk(source) for name in names)
        for log in (file for file in files if file.suffix == ".log"):
            try:
                shutil.copy(log, destination / "_".join(log.relative_to(source).parts))
            except FileNotFoundError:  # Its pod has just gone.
                continue


@pytest.fixture(scope="session")
def builder(pytestconfig):
    if not os.environ.get("SANDFLEET_E2E_ISOLATED"):
        pytest.fail("These tests start a kubelet, and so run only in the namespaces of `make e2e`.")
    with serving_downloads():
        yield images.Images(pytestconfig.getoption("layers"))


@pytest.fixture(scope="session")
def aloud(pytestconfig):
    return pytestconfig.pluginmanager.getplugin("capturemanager").global_and_fixture_disabled


@pytest.fixture(scope="session")
def cluster(builder, aloud):
    with aloud():
        print()
        for name in images.RECIPES:
            builder.build(name)
        with step("Loading the images"):
            node.start_runtime()
            for name in images.ON_THE_NODE:
                builder.load(name)
        with step("Starting the node"):
            internet.start()
            node.start_cluster()


@pytest.fixture(scope="session")
def installed(cluster, aloud):
    with aloud(), step("helm install"):
        pools.create_namespace(release.NAMESPACE)
        try:
            release.deploy("install")
        finally:
            _keep_pod_logs()
    os.environ.update(release.admin_variables())


@pytest.fixture(scope="session")
def published(builder, cluster, aloud):
    """Images that the node does not have, and must pull."""
    with aloud(), step("Filling the registries"):
        for registry in (registries.PUBLIC, registries.PRIVATE):
            registry.start()
        for name, image in registries.CONTENTS.items():
            registries.publish(builder, image, name)


@pytest.fixture(scope="session")
def member_cluster(builder, installed, aloud):
    """The member, of which the hub may not know yet."""
    with aloud(), step("Starting the member"):
        edge.start(builder)
    return edge.Member()


@pytest.fixture(scope="session")
def member(member_cluster, aloud):
    with aloud(), step("sandfleet clusters add"):
        enrolment.add()
    return member_cluster


@pytest.fixture
def offloaded(member, namespace):
    """A namespace at the baseline level, all of whose Pods go to the member."""
    pools.allow_root(namespace)
    release.sandfleet("offload", namespace, "--pods=Remote")
    return namespace


@pytest.fixture
def namespace(installed):
    """At the restricted Pod Security level. Its test also fails if a service crashes or is denied."""
    name = f"test-{secrets.token_hex(3)}"
    pools.create_namespace(name)
    yield name
    _keep_pod_logs()
    node.kubectl("delete", "namespace", name, "--wait=false", "--ignore-not-found")
    for pod in release.service_pods():
        assert not any(each["restartCount"] for each in pod["status"].get("containerStatuses", ())), pod
    for log in LOGS.rglob(f"{release.NAMESPACE}_*"):
        text = log.read_text().lower()
        for sign in ("traceback (most recent call last)", "permissions violation", "is forbidden: user"):
            assert sign not in text, f"{log.name}: {text[max(text.index(sign) - 300, 0) :][:3000]}"


@pytest.fixture
def client(namespace):
    with Client(owner=namespace) as connected:
        yield connected


@pytest.fixture
def e2b(namespace, monkeypatch):
    """Points the SDKs at the release."""
    monkeypatch.setenv("E2B_API_URL", f"http://{release.address('e2b-api', 3000)}")
    monkeypatch.setenv("E2B_SANDBOX_URL", f"http://{release.address('gateway', 8080)}")
    monkeypatch.setenv("E2B_DOMAIN", "localhost")
    monkeypatch.setenv("E2B_API_KEY", release.sandfleet("keys", "create", namespace, "-n", namespace).strip())
