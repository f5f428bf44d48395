"""A warm claim beside thousands of idle templates, and what those cost while nothing happens."""

import asyncio
import gc
import statistics
import uuid

from sandfleet.kube import HUB
from sandfleet.kube.resource import PODS
from sandfleet.messages.base import format_time
from sandfleet.resources import names
from sandfleet.resources.schemas.template_models import Environment
from sandfleet.resources.templates.objects import BuildSummary, Template, TemplateId
from sandfleet.runtime.tasks import for_each
from sandfleet.template_builder.catalog.admission import belonging_to
from sandfleet.template_builder.pool_spec import pool_name
from tests.bench.report import heap_megabytes, verdict
from tests.bench.sides import WAYS, Sides, figure_of, stock_for
from tests.support.waiting import eventually

SINGLES = 200
PATCHED = 20
IDLE_SECONDS = 15
MOST_SLOWDOWN = 1.1
BUILDER = "template-builder"
PATIENCE_SECONDS = 1800


async def store_built_template(world, number):
    """As a build with no steps leaves it. The template builder then makes its pool and PoolAutoscaler."""
    template, owner = TemplateId(world.namespace, world.owner, f"task-{number}"), {"owner": world.owner}
    stored = await world.apply(
        names.TEMPLATES, "Template", template.key.name, spec=owner | {"name": template.name}
    )
    image = f"docker.io/example/task-{number}@sha256:{number:064x}"
    build = await world.apply(
        names.TEMPLATE_BUILDS,
        "TemplateBuild",
        str(uuid.uuid4()),
        metadata=belonging_to(Template.read(HUB, stored)),
        spec=owner | {"template": template.name, "recipe": {"fromImage": image}},
    )
    summary, result = BuildSummary.read(HUB, build), Environment(image=image)
    status = {"phase": "Ready", "base": result.plain(), "result": result.plain()}
    status |= {"pool": pool_name(summary, result), "completionTime": format_time(summary.created_at)}
    await world.kube.patch(
        names.TEMPLATE_BUILDS, world.namespace, summary.key.name, {"status": status}, subresource="status"
    )


async def add_templates(world, count):
    await world.stop(BUILDER)
    await for_each(range(count), lambda number: store_built_template(world, number), at_once=16)
    await world.start(BUILDER)

    async def all_have_a_status():
        await asyncio.sleep(2)
        for resource in (names.POOL_AUTOSCALERS, names.TEMPLATES, names.SANDBOX_SETS):
            assert sum("status" in each for each in await world.objects(resource)) >= count, resource
        return True

    await eventually(all_have_a_status, PATIENCE_SECONDS)


async def idle_cost(sides):
    """The writes to Kubernetes, and each service's share of a core."""
    world = sides.world

    async def cpu_seconds():
        return {name: await world.metric(name, "process_cpu_seconds_total") for name in world.stack.services}

    await sides.settle()
    writes, before = await world.api_writes(), await cpu_seconds()
    await asyncio.sleep(IDLE_SECONDS)
    used = {name: (seconds - before[name]) / IDLE_SECONDS for name, seconds in (await cpu_seconds()).items()}
    heaps = {name: heap_megabytes(world.stack.pid(name)) for name in used}
    return await world.api_writes() - writes, used, heaps


async def medians(sides):
    """Of the bare patch, and of each of `WAYS`. The pool scaler is stopped, so no refill disturbs them."""
    world = sides.world
    await world.stop("pool-scaler")
    patched = sides.note_versions(await world.warm_sandboxes("patched"))
    gc.freeze()
    found = [figure_of(times, statistics.median).landed for times in await sides.singles(patched, SINGLES)]
    await world.client.release(selector="sandfleet.io/claim")
    await world.start("pool-scaler")
    return found


async def measure(world, count):
    sides, sizes = Sides(world), {"pool": stock_for(SINGLES), "patched": PATCHED}
    await world.apply_owner(templates={"maxTemplates": count})
    await sides.fill(sizes)
    _, cpu_without, heap_without = await idle_cost(sides)
    patch_without, *without = await medians(sides)
    await add_templates(world, count)
    await sides.wait_for_stock(sizes)
    writes, cpu_with, heap_with = await idle_cost(sides)
    pods = len(await world.objects(PODS, f"{names.POOL_LABEL} notin (pool,patched)"))
    patch_with, *with_them = await medians(sides)

    print(f"Median of {SINGLES}, with no templates and with {count} (target: at most {MOST_SLOWDOWN}x)")
    drift = patch_with / patch_without
    print(
        f"  {'bare guarded patch':<22}{patch_without * 1000:6.2f} ms {patch_with * 1000:6.2f} ms"
        f"  {drift:.2f}x"
    )
    for way, before, after in zip(WAYS, without, with_them, strict=True):
        # Minutes lie between the two, and the patch shows how much of the change is the machine's.
        slowdown = after / before
        print(
            f"  {way:<22}{before * 1000:6.2f} ms {after * 1000:6.2f} ms  {slowdown:.2f}x"
            f"  {verdict(slowdown <= MOST_SLOWDOWN)}; beside the patch {slowdown / drift:.2f}x"
        )
    listed = ", ".join(f"{number} {resource}" for resource, number in writes.items())
    print(f"\nPods of the idle templates: {pods}  {verdict(not pods)}")
    print(f"Writes to Kubernetes in {IDLE_SECONDS} idle seconds: {listed}")
    print(f"  target leases only: {verdict(set(writes) <= {'leases'})}")
    print("\nWhile idle, without and with the templates: share of a core, and MB of heap")
    for name in cpu_with:
        print(
            f"  {name:<22}{cpu_without[name]:6.1%} {cpu_with[name]:6.1%}"
            f"  {heap_without[name]:6.0f} {heap_with[name]:6.0f}"
        )
