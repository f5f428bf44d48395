"""The clients and the command offer the options of each request, and document them."""

import inspect
import re

import pytest
import typer
from typer.testing import CliRunner

import sandfleet.client as client
from sandfleet.cli.main import app
from sandfleet.cli.registry import MODULES, build_app
from sandfleet.cli.shared import network_flags
from sandfleet.client.admin import AsyncAdmin
from sandfleet.client.code import AsyncContexts
from sandfleet.client.events import AsyncEvents, Events
from sandfleet.client.files import AsyncFiles
from sandfleet.client.options import options_of
from sandfleet.client.secrets import AsyncSecrets, Secrets
from sandfleet.client.sync import Admin, Contexts, Files, Templates
from sandfleet.client.templates.calls import AsyncTemplates
from sandfleet.messages.verbs import ADMIN_VERBS, VERBS

PAGING = {"limit", "page_token", "wait_seconds"}
SET_BY_THE_CLIENT = {"update_id", "ids"}
COMMANDS = typer.main.get_command(app).commands
NETWORK_COMMANDS = {"update-network": "set", "denials": "denials"}
EVENT_VERBS = ("events", "admin.events")
CLASSES = [
    *(client.Client, client.Sandbox, client.Batch, client.Process, Admin, Files, Contexts, Templates),
    *(
        client.AsyncClient,
        client.AsyncSandbox,
        client.AsyncBatch,
        client.AsyncProcess,
        AsyncAdmin,
        AsyncFiles,
        AsyncContexts,
        AsyncTemplates,
        AsyncSecrets,
        AsyncEvents,
    ),
]


def parameters_of(method):
    return {*inspect.signature(method).parameters, *options_of(method)} - {"self", "options"}


def public_members(cls):
    ours = [base for base in cls.__mro__ if base.__module__.startswith("sandfleet.client")]
    return {
        name: member
        for base in reversed(ours)
        for name, member in vars(base).items()
        if not name.startswith(("_", "model_"))
        and (inspect.isfunction(member) or isinstance(member, property))
    }


@pytest.mark.parametrize(
    "verb",
    [
        verb
        for verb in VERBS | ADMIN_VERBS
        if verb not in ("history", "batch-begun", "batch-stopped", *EVENT_VERBS)
    ],
)
def test_both_clients_and_the_command_take_exactly_the_fields_of_the_request(verb):
    fields = set((VERBS | ADMIN_VERBS)[verb][0].model_fields) - PAGING - SET_BY_THE_CLIENT
    is_admin, name = verb in ADMIN_VERBS, verb.removeprefix("admin.")
    for cls in (Admin, AsyncAdmin) if is_admin else (client.Client, client.AsyncClient):
        assert parameters_of(getattr(cls, name.replace("-", "_"))) - {"on_progress"} == fields
    group = "admin" if is_admin else "network" if name in NETWORK_COMMANDS else None
    command = (COMMANDS[group].commands if group else COMMANDS)[NETWORK_COMMANDS.get(name, name)]
    if "network" in fields:
        fields = fields - {"network"} | network_flags.FLAGS.keys()
    of_the_command_alone = {"nats_url", "output", "count", "watch", "as_option", "owner"} - fields
    of_the_command_alone |= {"wait", "timeout"} if verb in ("expect", "announcement") else set()
    assert {parameter.name for parameter in command.params} - of_the_command_alone == fields


@pytest.mark.parametrize("cls", [Events, AsyncEvents])
def test_the_calls_for_events_and_tail_take_the_filters_of_the_request(cls):
    filters = set(ADMIN_VERBS["admin.events"][0].model_fields) - PAGING - {"order"}
    assert filters - set(VERBS["events"][0].model_fields) == {"owner"}
    assert parameters_of(cls.list) - {"limit", "oldest_first"} == filters
    assert parameters_of(cls.follow) - {"stop_at_end"} == filters
    assert filters - {parameter.name for parameter in COMMANDS["tail"].params} == {"types", "since_seconds"}


@pytest.mark.parametrize("verb", ["extend", "retain", "pause", "resume", "update", "update-network"])
@pytest.mark.parametrize("cls", [client.Sandbox, client.AsyncSandbox])
def test_a_sandbox_takes_every_field_of_the_request_but_the_target(cls, verb):
    method = getattr(cls, verb.replace("-", "_"))
    assert (
        parameters_of(method) == set(VERBS[verb][0].model_fields) - {"sandbox", "claim"} - SET_BY_THE_CLIENT
    )


@pytest.mark.parametrize("cls", CLASSES)
def test_every_public_call_documents_each_of_its_parameters(cls):
    assert cls.__doc__
    for name, member in public_members(cls).items():
        assert member.__doc__, name
        for parameter in parameters_of(member) if inspect.isfunction(member) else ():
            assert re.search(rf"`{parameter}`|^ +{parameter}: ", member.__doc__, re.MULTILINE), (
                name,
                parameter,
            )


def test_the_blocking_client_has_every_call_of_the_asyncio_one():
    assert public_members(client.AsyncClient).keys() - public_members(client.Client).keys() == {"is_open"}
    assert public_members(AsyncFiles).keys() == public_members(Files).keys()
    assert public_members(AsyncContexts).keys() == public_members(Contexts).keys()
    assert public_members(AsyncTemplates).keys() == public_members(Templates).keys()
    assert public_members(AsyncEvents).keys() == public_members(Events).keys()
    assert public_members(AsyncSecrets).keys() == public_members(Secrets).keys()


def test_the_help_lists_every_command_under_a_job():
    assert COMMANDS.keys() == MODULES.keys()
    shown = CliRunner().invoke(app, ["--help"]).output
    assert "Work in a sandbox:\n  exec " in shown
    assert all(f"\n  {name} " in shown for name in COMMANDS)


@pytest.mark.parametrize("name", MODULES)
def test_each_command_is_found_when_only_its_module_is_loaded(name):
    assert name in typer.main.get_command(build_app([name])).commands
