"""Prints sandboxes, releases and pools, as tables or as JSON."""

import time
from collections.abc import Sequence
from datetime import datetime
from operator import attrgetter

import typer

from sandfleet.cli.shared.output import Format, print_json, print_table, short_duration
from sandfleet.client import FOREVER, NetworkRules, PoolInfo, ReleaseReply, SandboxInfo
from sandfleet.client.losses import describe_loss
from sandfleet.kube import HUB
from sandfleet.messages.replies import GetReply, ListReply, State

Row = tuple[object, ...]
KEPT = "files, but no processes"
RESTART_COSTS = "which cost its processes and its files outside volumes"


def show_sandbox(sandbox: SandboxInfo, output: Format, *more: tuple[str, str]) -> None:
    if output is Format.JSON:
        print_json(GetReply(sandbox=sandbox).plain())
        return
    rows = [
        ("id", sandbox.id),
        ("claim", sandbox.claim),
        ("batch", sandbox.batch),
        ("state", state_of(sandbox)),
        ("why", sandbox.message),
        ("lost", describe_loss(sandbox)),
        ("restarted", sandbox.restarted_at and f"{_dated(sandbox.restarted_at)}, {RESTART_COSTS}"),
        ("template", sandbox.template and f"{sandbox.template}:{sandbox.build}"),
        ("pool", sandbox.pool),
        ("object", f"{sandbox.cluster}/{sandbox.remote_namespace or sandbox.namespace}/{sandbox.name}"),
        ("image", sandbox.image),
        ("snapshot", sandbox.snapshot),
        ("forked from", sandbox.forked_from),
        ("kept", sandbox.kept and KEPT),
        ("ip", sandbox.ip),
        ("pauses", time_until(sandbox.pauses_at)),
        ("pauses if idle", sandbox.pause_when_idle_seconds and f"for {sandbox.pause_when_idle_seconds} s"),
        ("resumes", "on a request" if sandbox.auto_resume else ""),
        ("pause mode", sandbox.pause_mode),
        ("paused", sandbox.paused_at and _dated(sandbox.paused_at)),
        ("files saved", sandbox.saved_at and _dated(sandbox.saved_at)),
        ("retention", _retention(sandbox.paused_retention_seconds)),
        ("expires", "" if sandbox.reason else _time_left(sandbox)),
        ("ended", sandbox.ended_at and f"{sandbox.ended_at.astimezone():%Y-%m-%d %H:%M:%S %Z}"),
        ("labels", _joined(sandbox.labels)),
        ("url", sandbox.url),
        ("token", sandbox.token),
        ("previews", sandbox.previews),
        ("preview host", sandbox.preview_domain and f"PORT-{sandbox.id}.{sandbox.preview_domain}"),
        ("localhost ports", "hidden" if sandbox.expose_localhost_ports is False else ""),
        ("host mask", sandbox.mask_request_host),
        ("https ports", ",".join(map(str, sandbox.https_ports or ()))),
        ("network", _network(sandbox.network)),
        ("preview token", sandbox.preview_token),
        *more,
    ]
    print_table(row for row in rows if row[1])


def show_sandboxes(sandboxes: Sequence[SandboxInfo], output: Format, *, with_owner: bool = False) -> None:
    if output is Format.JSON:
        print_json(ListReply(sandboxes=list(sandboxes)).plain())
        return
    ordered = sorted(sandboxes, key=lambda sandbox: (sandbox.owner, str(sandbox.claimed_at), sandbox.claim))
    rows = [
        (s.owner, s.name, s.id, s.claim, s.namespace, s.pool, state_of(s), _time_left(s), _joined(s.labels))
        for s in ordered
    ]
    titles = ("OWNER", "NAME", "ID", "CLAIM", "NAMESPACE", "POOL", "STATE", "EXPIRES", "LABELS")
    table = _with_pauses([titles, *rows], ordered, position=7)
    table = _with_clusters(table, [sandbox.cluster for sandbox in ordered], position=6)
    print_table(row if with_owner else row[2:] for row in table)


def show_release(reply: ReleaseReply, output: Format) -> None:
    if output is Format.JSON:
        print_json(reply.plain())
        return
    lines = [f"released {id_}" for id_ in reply.released] + [f"cancelled {id_}" for id_ in reply.cancelled]
    typer.echo("\n".join(lines) or "nothing left to release")


def pools_in_order(found: list[PoolInfo]) -> list[PoolInfo]:
    return sorted(found, key=lambda pool: (pool.namespace, pool.name, pool.cluster != HUB, pool.cluster))


def print_pools(found: list[PoolInfo]) -> None:
    found = pools_in_order(found)
    counts = ("desired", "available", "updated", "starting", "claimed", "waiting")
    titles = ("NAMESPACE", "POOL", *map(str.upper, counts), "REVISION", "PROBLEM")
    rows = [(p.namespace, p.name, *attrgetter(*counts)(p), _revision(p), p.problem) for p in found]
    print_table(_with_clusters([titles, *rows], [pool.cluster for pool in found], position=2))


def _revision(pool: PoolInfo) -> str | None:
    """During a rollout, the last good one and the new one."""
    return "->".join(dict.fromkeys(filter(None, (pool.last_good_revision, pool.revision)))) or None


def _with_clusters(table: Sequence[Row], clusters: list[str], position: int) -> Sequence[Row]:
    """Adds that column only if anything is in a member."""
    if set(clusters) <= {HUB}:
        return table
    cells = zip(table, ["CLUSTER", *clusters], strict=True)
    return [(*row[:position], cluster, *row[position:]) for row, cluster in cells]


def _with_pauses(table: Sequence[Row], sandboxes: Sequence[SandboxInfo], position: int) -> Sequence[Row]:
    """Adds those columns only if any sandbox is paused or has lost something."""
    if not any(each.state == State.PAUSED or each.lost for each in sandboxes):
        return table
    cells = [
        (s.paused_at and s.pause_mode, _ago(s.paused_at), _ago(s.saved_at), s.lost and s.lost.what)
        for s in sandboxes
    ]
    pairs = zip(table, [("KEPT", "PAUSED", "SAVED", "LOST"), *cells], strict=True)
    return [(*row[:position], *more, *row[position:]) for row, more in pairs]


def state_of(sandbox: SandboxInfo) -> str:
    return f"{sandbox.state} ({sandbox.reason})" if sandbox.reason else sandbox.state


def time_until(moment: datetime | None) -> str:
    return f"in {short_duration(moment.timestamp() - time.time())}" if moment else ""


def _ago(moment: datetime | None) -> str:
    return f"{short_duration(time.time() - moment.timestamp())} ago" if moment else ""


def _dated(moment: datetime) -> str:
    return f"{moment.astimezone():%Y-%m-%d %H:%M:%S %Z} ({_ago(moment)})"


def _network(rules: NetworkRules | None) -> str:
    if not rules or not rules.needs_firewall:
        return ""
    if rules.denies_all and not rules.allow_out:
        return "closed"
    return "has rules, which `sandfleet network show` lists"


def _retention(seconds: int | None) -> str:
    return "forever" if seconds == FOREVER else short_duration(seconds) if seconds else ""


def _time_left(sandbox: SandboxInfo) -> str:
    if sandbox.expires_at and sandbox.expires_at.timestamp() - time.time() > FOREVER * 0.9:
        return "never"
    if sandbox.state == State.PAUSED and sandbox.expires_at:
        return f"{sandbox.expires_at.astimezone():%Y-%m-%d %H:%M %Z} ({time_until(sandbox.expires_at)})"
    return time_until(sandbox.expires_at)


def _joined(labels: dict[str, str]) -> str:
    return ",".join(f"{key}={value}" for key, value in sorted(labels.items()))


def heading(text: str) -> None:
    typer.secho(f"\n== {text}", bold=True)
