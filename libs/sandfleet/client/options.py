"""Each verb's options, declared once. The clients' docstrings and the command's flags are made from them.

An option is a field of the verb's request, in snake case. None means the same as leaving it out.
"""

import inspect
from collections.abc import Callable, Mapping
from typing import Annotated, Any, TypedDict, TypeVar, get_args

from pydantic.alias_generators import to_camel

from sandfleet.messages.errors import Code, SandfleetError
from sandfleet.messages.network import NetworkRules

T = TypeVar("T")
Seconds = float | None
Switch = bool | None
Text = str | None
Pairs = dict[str, str] | None
Network = NetworkRules | Mapping[str, Any]
"""Network rules, or a dict of their fields, such as `{"allow_internet_access": False}`."""


class ClaimOptions(TypedDict, total=False):
    id: Annotated[Text, "The claim's id, which makes it safe to repeat. Random by default."]
    batch: Annotated[Text, "The batch that the claim belongs to. A named batch is safe to repeat."]
    template: Annotated[Text, "A built template in place of a pool, as name, name:tag or name:buildID."]
    snapshot: Annotated[Text, "Start with the files of the snapshot that has this id or name."]
    namespace: Annotated[Text, "The pool's namespace. By default the snapshot's, else 'default'."]
    timeout_seconds: Annotated[Seconds, "How long to wait for a sandbox. By default 60 seconds."]
    lifetime_seconds: Annotated[Seconds, "How long the sandbox lives. By default an hour."]
    pause_on_expiry: Annotated[Switch, "Pause the sandbox when its lifetime ends, instead of deleting it."]
    pause_mode: Annotated[Text, "What its pauses keep: memory, files or volumes. By default all that it can."]
    paused_retention_seconds: Annotated[Seconds, "How long to keep it after each pause. By default 30 days."]
    accept_data_loss: Annotated[Switch, "Allow a pause on expiry that would keep no file."]
    auto_resume: Annotated[Switch, "Resume the sandbox when a request for it reaches the gateway."]
    pause_when_idle_seconds: Annotated[
        Seconds, "Pause the sandbox after this long without a request or a running command. 0 is never."
    ]
    wait: Annotated[Switch, "Wait for a refill if the pool is empty. On by default."]
    create_on_no_stock: Annotated[Switch, "Start a new sandbox if the pool is empty."]
    speculate: Annotated[Switch, "Take a sandbox that is still starting if the pool is empty."]
    image: Annotated[Text, "Change the first container to this image, which the pool must allow."]
    wait_ready_timeout_seconds: Annotated[
        Seconds, "How long a sandbox may take to get ready. By default half the timeout, at least 30 seconds."
    ]
    reserve_failed_sandbox: Annotated[Switch, "Keep a sandbox that does not get ready, and try no other."]
    labels: Annotated[Pairs, "Labels to put on the sandbox."]
    annotations: Annotated[Pairs, "Annotations to put on the sandbox."]
    env_vars: Annotated[Pairs, "Environment variables for every command in the sandbox."]
    dynamic_volumes_mount: Annotated[list[dict[str, Any]] | None, "PersistentVolumes to mount."]
    previews: Annotated[Text, "Open its ports: 'public' to anybody, 'private' to its preview token."]
    expose_localhost_ports: Annotated[Switch, "Reach servers that listen only on loopback. On by default."]
    mask_request_host: Annotated[Text, "The Host that its servers are sent. ${PORT} stands for the port."]
    https_ports: Annotated[list[int] | None, "Its ports that speak TLS. Their certificates are not checked."]
    network: Annotated[Network | None, "What it may reach. By default its snapshot's rules, else its pool's."]
    skip_init_runtime: Annotated[Switch, "Leave the agent uninitialised, so that it runs no command."]
    required_features: Annotated[list[str] | None, "What the pool must offer: agent, firewall."]
    clusters: Annotated[list[str] | None, "Claim only in these clusters. The hub is named 'hub'."]
    cluster_selector: Annotated[Text, "Claim only in clusters with these labels, written as for kubectl."]


class ExtendOptions(TypedDict, total=False):
    shorten: Annotated[Switch, "Also move an expiry that was later."]


class WaitOptions(TypedDict, total=False):
    timeout_seconds: Annotated[Seconds, "How long to wait. By default 60 seconds; 0 does not wait."]


class PauseOptions(WaitOptions, total=False):
    mode: Annotated[Text, "What to keep: memory, files or volumes. By default the sandbox's pause mode."]
    after_seconds: Annotated[Seconds, "Pause the sandbox after this long. By default now."]
    keep_seconds: Annotated[Seconds, "How long to keep the sandbox after this pause, even if it is resumed."]
    accept_data_loss: Annotated[Switch, "Allow a pause that would keep no file."]


class ResumeOptions(WaitOptions, total=False):
    lifetime_seconds: Annotated[Seconds, "Also extend the sandbox, to this long from now."]
    shorten: Annotated[Switch, "Let the new lifetime of a paused sandbox move an expiry that was later."]
    accept_data_loss: Annotated[Switch, "Go on without a volume that was deleted, or damaged saved files."]
    drop_memory: Annotated[Switch, "Start afresh from its saved files, without its processes."]
    roll_back: Annotated[Switch, "Go back to older files if it lost its Pod while it ran. On by default."]


class SavingOptions(TypedDict, total=False):
    id: Annotated[Text, "The request's id, which makes it safe to repeat. Random by default."]
    memory: Annotated[Switch, "Also keep memory and processes. This is refused."]


class SnapshotOptions(SavingOptions, total=False):
    name: Annotated[Text, "A name to claim it by. One that is in use moves to this snapshot."]
    retention_seconds: Annotated[Seconds, "How long to keep the snapshot. By default 30 days."]
    keep_forever: Annotated[Switch, "Keep the snapshot until it is deleted."]


class ForkOptions(SavingOptions, total=False):
    batch: Annotated[Text, "The children's batch. By default it is named after the fork's id."]
    timeout_seconds: Annotated[Seconds, "How long each child may take after the save. By default 60 seconds."]
    lifetime_seconds: Annotated[Seconds, "How long each child lives. By default an hour."]
    create_on_no_stock: Annotated[Switch, "Start new sandboxes if the pool has too few."]
    clusters: Annotated[list[str] | None, "Place the children only in these clusters."]
    network: Annotated[Network | None, "What the children may reach. By default what the source may."]


class ReleaseOptions(TypedDict, total=False):
    claim: Annotated[Text, "Release this claim's sandbox, or cancel the claim if it still waits."]
    selector: Annotated[Text, "Release the sandboxes with these labels, written as for kubectl."]
    batch: Annotated[Text, "Release this batch's sandboxes, and cancel its waiting claims."]


class AdminReleaseOptions(ReleaseOptions, total=False):
    owner: Annotated[Text, "Whose sandboxes to release. Only a sandbox's id needs no owner."]


def request_fields(options: Mapping[str, Any], declared: type) -> dict[str, Any]:
    """Returns the options under their names on the wire. Raises `invalid` for an undeclared one."""
    check_known(options, declared)
    return {to_camel(name): on_wire(value) if name == "network" else value for name, value in options.items()}


def on_wire(network: object) -> object:
    """Network rules under their names on the wire. What is no rule stays, for the request to refuse."""
    if isinstance(network, NetworkRules):
        return network.plain()
    if not isinstance(network, Mapping):
        return network
    names = {name: to_camel(name) for name in NetworkRules.model_fields if to_camel(name) not in network}
    return {names.get(name, name): value for name, value in network.items()}


def check_known(options: Mapping[str, Any], declared: type) -> None:
    if unknown := sorted(options.keys() - declared.__annotations__.keys()):
        known = ", ".join(declared.__annotations__)
        raise SandfleetError(Code.INVALID, f"{unknown[0]}: unknown option, the options are {known}")


def options_of(function: Callable[..., object]) -> dict[str, tuple[Any, ...]]:
    """Returns the type and description of each option that `**options: Unpack[...]` stands for."""
    unpacked = get_args(function.__annotations__.get("options"))
    return {name: get_args(hint) for each in unpacked for name, hint in each.__annotations__.items()}


def documents_options(cls: type[T]) -> type[T]:
    """Appends the description of each option to the docstrings of a class's methods."""
    for method in filter(inspect.isfunction, vars(cls).values()):
        if lines := [f"    {name}: {text}" for name, (_, text) in options_of(method).items()]:
            method.__doc__ = "\n".join([inspect.getdoc(method) or "", "", "Options:", *lines])
    return cls


def documented_like(original: type) -> Callable[[type[T]], type[T]]:
    """Gives each method of a blocking class the docstring of its asyncio counterpart."""

    def copy_docstrings(cls: type[T]) -> type[T]:
        for name, method in vars(cls).items():
            if callable(method) and not method.__doc__ and name in vars(original):
                method.__doc__ = vars(original)[name].__doc__
        return cls

    return copy_docstrings
