import pytest

from sandfleet.devstack.processes import ProcessTable
from sandfleet.inventory.reader import InventoryReader
from sandfleet.inventory.store import Inventory
from sandfleet.runtime.discovery import service_names
from tests.support import fork_server
from tests.support.agent_pools import misleading_variables, sdk_variables
from tests.support.backends import DATABASES, chosen, empty_database, running_postgres, running_stack
from tests.support.clusters import Clusters
from tests.support.consoles import Console, running_browser
from tests.support.guest import temporary_guest
from tests.support.internet import Internet
from tests.support.inventories import closing
from tests.support.mirrors import Mirror
from tests.support.world import FLEET_MEMBERS, TEMPLATE_FORMS, Fleet, World

# These work the same on a shorter clock. Not leases or staleness, which would run out on a busy machine.
QUICK = {
    "SANDFLEET_OUTAGE_GRACE_SECONDS": "2",
    "SANDFLEET_PROBE_SECONDS": "1",
    "SANDFLEET_REDELIVERY_SECONDS": "3",
    "SANDFLEET_TRUST_SECONDS": "3",
}


# In the order in which they run. The fleet's tests take longest, and those without a shared stack come last.
STACKS = {
    "fleet_stack": {"fleet_stack", "fleet"},
    "process_stack": {"process_stack", "live_world", "e2b_world"},
    "simulated_stack": {"simulated_stack", "world"},
    "": set(),
}
# Each keeps one worker for minutes, so it must not be the last to start.
LONGEST = ("test_chaos", "test_chart", "test_tutorials", "test_upgrade")
IN_ONE_WORKER = ("fleet_stack", "process_stack")
# Fixtures and parameters that make a test a system test. The last two repeat what another parameter runs.
SYSTEM = {*STACKS["fleet_stack"], "own_fleet", "console", "postgres_server", "postgresql", "ref"}

_running = {}


def _used_by(item):
    """A test may also name its world in a parameter, which no list of fixtures shows."""
    parameters = item.callspec.params.values() if hasattr(item, "callspec") else ()
    return {*item.fixturenames, *(value for value in parameters if isinstance(value, str))}


def _shared_stack(item):
    return next((stack for stack, fixtures in STACKS.items() if _used_by(item) & fixtures), "")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Each worker starts its own stacks, so the tests of one stack run in a row."""
    items.sort(key=lambda item: item.path.stem not in LONGEST)
    items.sort(key=lambda item: item.path.stem != "test_clean_start")  # They need an unused stack.
    items.sort(key=lambda item: list(STACKS).index(_shared_stack(item)))
    for item in items:
        stack = _shared_stack(item)
        item.add_marker(pytest.mark.xdist_group(stack if stack in IN_ONE_WORKER else item.path.stem + stack))
        if _used_by(item) & SYSTEM:
            item.add_marker(pytest.mark.system)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_teardown(item, nextitem):
    """A stack ends with its last test, since even an idle one takes a fifth of a core."""
    stack = _shared_stack(item)
    try:
        return (yield)
    finally:
        if stack in _running and nextitem and _shared_stack(nextitem) != stack:
            _running.pop(stack).down()


def _sharing(name, tmp_path_factory, **options):
    with running_stack(
        tmp_path_factory.mktemp(name.removesuffix("_stack")), settings=QUICK, **options
    ) as handles:
        _running[name] = handles[0]
        yield handles


@pytest.fixture(scope="session", autouse=True)
def forked_services():
    """Stacks that this process drives get their services from the fork server."""
    modules = {f"sandfleet.{name.replace('-', '_')}" for name in (*service_names(), "connector")}
    spawn_afresh = ProcessTable.spawn

    def spawn(processes, name, command, env, *more, **options):
        if command[-1] not in modules or not fork_server.can_fork(env):
            return spawn_afresh(processes, name, command, env, *more, **options)
        with processes.log_path(name).open("ab") as log:
            pid, report = fork_server.start(command[-1], [], env, processes.directory, log, log)
        report.close()
        return processes.record(name, pid)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ProcessTable, "spawn", spawn)
        yield


@pytest.fixture(scope="session")
def simulated_stack(tmp_path_factory):
    yield from _sharing("simulated_stack", tmp_path_factory, node="simulated")


@pytest.fixture(scope="session")
def process_stack(tmp_path_factory):
    yield from _sharing("process_stack", tmp_path_factory, node="process")


@pytest.fixture(scope="session")
def fleet_stack(tmp_path_factory):
    postgres = chosen("SANDFLEET_TEST_DATABASE", DATABASES) == "postgresql"
    yield from _sharing(
        "fleet_stack", tmp_path_factory, node="process", members=len(FLEET_MEMBERS), postgres=postgres
    )


@pytest.fixture(scope="session")
def postgres_server(tmp_path_factory):
    with running_postgres(tmp_path_factory.mktemp("postgres")) as server:
        yield server


@pytest.fixture(params=DATABASES)
def database_url(request, tmp_path):
    """Runs a test twice, each time with an empty database."""
    if request.param == "sqlite":
        yield f"sqlite:///{tmp_path}/inventory.db"
    else:
        with empty_database(request.getfixturevalue("postgres_server")) as url:
            yield url


@pytest.fixture
async def ends(database_url):
    """The writing and the reading end of an empty inventory."""
    async with (
        closing(Inventory(database_url)) as inventory,
        closing(InventoryReader(database_url)) as reader,
    ):
        await inventory.migrate()
        yield inventory, reader


async def _world_on(handles, kind=World):
    logs = sorted((handles[0].directory / "logs").glob("*.log"))
    already_read = {log: log.stat().st_size for log in logs}
    async with kind(*handles) as world:
        yield world
    _assert_clean_logs(handles[0], already_read)


def _assert_clean_logs(stack, already_read):
    for log in (stack.directory / "logs").glob("*.log"):
        written = log.read_bytes()[already_read.get(log, 0) :].decode(errors="replace")
        for sign in ("Traceback (most recent call last)", "permissions violation"):
            assert sign not in written, f"{log.name}: {written[max(written.index(sign) - 300, 0) :][:4000]}"


@pytest.fixture
async def world(simulated_stack):
    """Pods are only reported Ready."""
    async for handle in _world_on(simulated_stack):
        yield handle


@pytest.fixture
async def live_world(process_stack):
    """Pods run as processes."""
    async for handle in _world_on(process_stack):
        yield handle


@pytest.fixture
async def e2b_world(live_world, monkeypatch):
    """The E2B SDKs, here and in children, use its stack with a key for its owner and namespace."""
    for name in misleading_variables():
        monkeypatch.delenv(name)
    for name, value in (await sdk_variables(live_world)).items():
        monkeypatch.setenv(name, value)
    return live_world


@pytest.fixture
async def internet(live_world):
    """Servers of our own, which are all that the test's sandboxes can reach."""
    async with Internet(live_world.stack) as handle:
        yield handle


@pytest.fixture
async def fleet(fleet_stack):
    """A hub and two registered members, open to every namespace. Pods run as processes."""
    async for handle in _world_on(fleet_stack, Fleet):
        yield handle


@pytest.fixture(params=TEMPLATE_FORMS)
def both_template_forms(request, monkeypatch):
    """Runs a test twice: `apply_pool` gives the template inline, and then through a SandboxTemplate."""
    monkeypatch.setenv("SANDFLEET_TEST_TEMPLATES", request.param)
    return request.param


@pytest.fixture(scope="session")
def browser_address(tmp_path_factory):
    with running_browser(tmp_path_factory.mktemp("browser")) as address:
        yield address


@pytest.fixture
async def console(request, browser_address):
    """A browser, and the console of the test's world, which the test must name before it."""
    world = next(value for value in request.node.funcargs.values() if isinstance(value, World))
    async with Console(world, browser_address) as handle:
        yield handle


@pytest.fixture
async def clusters(fleet):
    async with Clusters(fleet) as handle:
        yield handle


@pytest.fixture
async def guest(fleet, tmp_path):
    async with temporary_guest(fleet, tmp_path) as handle:
        yield handle


@pytest.fixture
async def mirror(fleet):
    """The test's namespace, offloaded to member-1."""
    async with Mirror(fleet) as handle:
        await handle.offload()
        yield handle


@pytest.fixture
async def own_fleet(tmp_path):
    """A hub and one member for one test alone, which need not tidy up."""
    services = ["watcher", "cluster-synchro", "reflector"]
    with running_stack(tmp_path, node="simulated", members=1, services=services, settings=QUICK) as handles:
        fleet = await Fleet(*handles).__aenter__()
        try:
            yield fleet
        finally:
            await fleet.close()
    _assert_clean_logs(handles[0], {})
