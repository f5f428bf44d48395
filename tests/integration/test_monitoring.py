"""The dashboard and the alert rules, against the metrics that the services really export."""

from collections import defaultdict

from prometheus_client.parser import text_string_to_metric_families

from sandfleet.resources.names import PEDIA_CLUSTERS
from sandfleet.runtime.discovery import service_names
from tests.support.queries import alert_queries, dashboard_queries, misfits
from tests.support.waiting import eventually_equal
from tests.support.world import SERVING


async def test_every_query_fits_what_is_exported(fleet, mirror):
    # A metric with labels has no series until its subject has happened once.
    await fleet.full_pool(1, template=SERVING)
    await fleet.full_pool(0, "empty")
    await fleet.fetch(await fleet.client.claim("pool", namespace=fleet.namespace))
    await fleet.submit(fleet.claim_body("waits", pool="empty"))
    await fleet.run("kubectl", "--context", "search", "get", "configmaps")
    async with fleet.http.get(f"{fleet.stack.env['E2B_API_URL']}/v2/sandboxes"):
        pass
    queries = [*alert_queries(), *dashboard_queries()]

    async def all_misfits():
        exported = defaultdict(lambda: defaultdict(set))
        for service in service_names():
            async with fleet.http.get(f"{fleet.stack.health_url(service)}/metrics") as response:
                families = text_string_to_metric_families(await response.text())
            for sample in (sample for family in families for sample in family.samples):
                values = exported[sample.name]
                for label, value in sample.labels.items():
                    values[label].add(value)
        assert exported["sandfleet_info"]["service"] == set(service_names())
        return [misfit for query in queries for misfit in misfits(query, exported)]

    async def give_connector(carries):
        annotations = {"sandfleet.io/connector": carries}
        await fleet.kube.patch(PEDIA_CLUSTERS, "", "member-2", {"metadata": {"annotations": annotations}})

    try:
        await give_connector("sandboxes")
        await fleet.start("connector-server")
        await fleet.start("console")
        assert len(queries) > 60
        await eventually_equal(all_misfits, [])
    finally:
        await give_connector(None)
        await fleet.client.release(claim="waits")
