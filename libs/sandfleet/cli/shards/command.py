"""`sandfleet shards`."""

from typing import Annotated

import typer

from sandfleet.cli.shards.inject import inject
from sandfleet.cli.shared.hub import HubContext, Kubeconfig, with_hub
from sandfleet.cli.shared.options import Output
from sandfleet.cli.shared.output import Format, print_json, print_table, printable
from sandfleet.kube import Json, Kube
from sandfleet.resources import conditions
from sandfleet.resources.names import SHARDING_CONFIGS

app = typer.Typer()
app.command()(inject)


@app.callback(invoke_without_command=True)
def shards(
    context: typer.Context,
    namespace: Annotated[str, typer.Option("--namespace", "-n", help="Only this namespace.")] = "",
    kubeconfig: Kubeconfig = None,
    hub_context: HubContext = None,
    output: Output = Format.TABLE,
) -> None:
    """Show each ShardingConfig's replicas, with their hash and role, and what blocks a rollout."""
    if context.invoked_subcommand:
        return

    async def declared(hub: Kube) -> list[Json]:
        return [
            _summary(each) async for each in hub.items(SHARDING_CONFIGS, namespace) if not _is_child(each)
        ]

    configs = with_hub(declared, kubeconfig, hub_context)
    if output is Format.JSON:
        print_json({"configs": configs})
        return
    if not configs:
        typer.echo(printable(f"There is no ShardingConfig{f' in {namespace}' if namespace else ''}."))
    for position, config in enumerate(configs):
        heading = (f"{config['namespace']}/{config['name']}", config["reason"], config["message"])
        typer.echo("\n" * bool(position) + printable(": ".join(filter(None, heading))))
        columns = ("name", "shard", "role", "state", "currentHash", "expectedHash")
        if rows := [[replica.get(column, "-") for column in columns] for replica in config["members"]]:
            print_table([("REPLICA", "SHARD", "ROLE", "STATE", "CURRENT", "EXPECTED"), *rows])
        for blocker in config["blockers"]:
            typer.echo(printable(f"Blocked: {blocker}"))


def _is_child(config: Json) -> bool:
    return any(owner["kind"] == "ShardingConfig" for owner in config["metadata"].get("ownerReferences", ()))


def _summary(config: Json) -> Json:
    meta, status = config["metadata"], config.get("status", {})
    ready = conditions.find(status, "Ready")
    if status.get("observedGeneration") != meta["generation"]:
        ready = {"reason": "NotSeen", "message": "the sharder has yet to look at it: see `sandfleet status`"}
    children = status.get("root", {}).get("childShardingConfigs", [])
    return {
        "namespace": meta["namespace"],
        "name": meta["name"],
        "ready": ready.get("status") == "True",
        "reason": ready.get("reason"),
        "message": ready.get("message"),
        "shards": children if "root" in config["spec"] else [meta["name"]],
        "members": status.get("members", []),
        "blockers": status.get("blockers", []),
    }
