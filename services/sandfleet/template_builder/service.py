from functools import partial

from sandfleet.kube import HUB
from sandfleet.kube.resource import PODS
from sandfleet.resources import names
from sandfleet.runtime.rbac import Rule
from sandfleet.runtime.runtime import Runtime
from sandfleet.runtime.sandboxes import build_news
from sandfleet.runtime.service import Service
from sandfleet.runtime.tasks import race
from sandfleet.template_builder.building import wiring as building
from sandfleet.template_builder.catalog import wiring as catalog
from sandfleet.template_builder.pools import Pools
from sandfleet.template_builder.settings import TemplateBuilderSettings
from sandfleet.template_builder.state import State


async def run(runtime: Runtime[TemplateBuilderSettings]) -> None:
    state = State(runtime)
    state.builds.on_change(partial(build_news.tell_claimers, runtime.bus, runtime.spawn))
    pools = Pools(state)
    run_catalog = catalog.set_up(runtime, state, pools)
    run_builds = building.set_up(runtime, state, pools)

    async def run_term() -> None:
        await runtime.wait_until(lambda: runtime.loaded(HUB))
        await race(run_catalog(), run_builds())

    await runtime.lead(run_term)


SERVICE = Service(
    name="template-builder",
    summary="Keeps owners' templates, builds them in sandboxes, and makes their pools.",
    settings=TemplateBuilderSettings,
    run=run,
    elected=True,
    serves_hosts=True,
    probes_idle_hosts=False,
    reconciles=True,
    caches=(
        *(names.TEMPLATES, names.TEMPLATE_BUILDS, names.SANDBOX_OWNERS),
        *(names.SANDBOX_SETS, names.SANDBOX_TEMPLATES),
        *dict.fromkeys((*catalog.CACHES, *building.CACHES)),
    ),
    rules=(
        Rule(names.TEMPLATES, ("get", "create", "delete")),
        Rule(names.TEMPLATES, ("patch",), "status"),
        Rule(names.TEMPLATE_BUILDS, ("get", "list", "create", "patch", "delete")),
        Rule(names.TEMPLATE_BUILDS, ("patch",), "status"),
        Rule(names.SANDBOX_SETS, ("get", "create", "patch", "delete")),
        Rule(names.POOL_AUTOSCALERS, ("create",)),
        Rule(PODS, ("create",)),  # Only as a dry run, which shows whether a namespace admits the firewall.
        Rule(names.OFFLOADINGS, ("get",)),
        *catalog.RULES,
        *building.RULES,
    ),
    secret_verbs=catalog.SECRET_VERBS,
    publishes=(build_news.SUBJECT, *catalog.PUBLISHES, *building.PUBLISHES),
    subscribes=(*catalog.SUBSCRIBES, *building.SUBSCRIBES),
)
