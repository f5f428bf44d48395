import { Alert, Anchor, Paper, SimpleGrid, Tabs } from "@mantine/core";
import { TriangleAlert } from "lucide-react";
import { Link, useLocation } from "wouter";
import { useFeed, useViewer, withQuery } from "../../api";
import { DataTable, Empty, formatCount, Loaded, Page, plural, Stat, StatusBadge } from "../../components";
import { type PoolInfo, sum } from "../pools/data";
import { StockBar } from "../pools/parts";
import type { FleetStatus } from "./data";
import { Search } from "./Search";

const TABS = { clusters: "Clusters", services: "Services and shards", offloading: "Offloaded namespaces", search: "Search" };

export function Fleet({ params }: { params: { tab?: string } }) {
  const [{ isAdmin }, [, navigate]] = [useViewer(), useLocation()];
  const feed = useFeed<FleetStatus>(isAdmin ? "/api/fleet" : null);
  const tab = params.tab && Object.hasOwn(TABS, params.tab) ? params.tab : "clusters";
  if (!isAdmin) {
    return (
      <Page title="Fleet">
        <Empty title="The fleet is the administrator's" command="sandfleet console --admin">
          With the hub's kubeconfig, this prints a link that signs in to it.
        </Empty>
      </Page>
    );
  }
  const View = { clusters: Clusters, services: Services, offloading: Offloadings }[tab];
  return (
    <Page title="Fleet">
      <Totals fleet={feed.data} />
      <Tabs value={tab} onChange={(next) => navigate(next === "clusters" ? "/fleet" : `/fleet/${next}`)}>
        <Tabs.List mb="md">
          {Object.entries(TABS).map(([value, label]) => <Tabs.Tab key={value} value={value}>{label}</Tabs.Tab>)}
        </Tabs.List>
        <Tabs.Panel value={tab}>
          {View ? (
            <Paper withBorder><Loaded feed={feed}>{(fleet) => <View {...fleet} />}</Loaded></Paper>
          ) : (
            <Search clusters={feed.data?.clusters.map((cluster) => cluster.name) ?? []} />
          )}
        </Tabs.Panel>
      </Tabs>
    </Page>
  );
}

function Totals({ fleet }: { fleet?: FleetStatus }) {
  const share = (states?: boolean[]) => ({
    value: !states ? "–" : states.length ? `${states.filter(Boolean).length} of ${states.length}` : "0",
    color: states?.includes(false) ? "red" : undefined,
  });
  return (
    <SimpleGrid cols={{ base: 1, xs: 3 }} spacing="md">
      <Stat label="Clusters ready" {...share(fleet?.clusters.map((each) => each.ready))} />
      <Stat label="Replicas ready" {...share(fleet && [...fleet.replicas.map((each) => each.ready), ...fleet.absent.map(() => false)])} />
      <Stat label="Offloaded namespaces ready" {...share(fleet?.offloadings.map((each) => each.phase === "Ready"))} />
    </SimpleGrid>
  );
}

function Clusters({ clusters }: FleetStatus) {
  const pools = useFeed<{ pools: PoolInfo[] }>("/api/pools").data?.pools ?? [];
  const rows = clusters.map((cluster) => {
    const there = pools.filter((pool) => pool.cluster === cluster.name);
    const total = (field: "available" | "starting" | "desired" | "claimed") => sum(there.map((pool) => pool[field]));
    const stock = { available: total("available"), starting: total("starting"), desired: total("desired") };
    return { ...cluster, pools: there.length, claimed: total("claimed"), stock };
  });
  return (
    <>
      <DataTable
        label="Clusters"
        rows={rows.toSorted((a, b) => Number(a.ready) - Number(b.ready))}
        keyOf={(row) => row.name}
        columns={[
          { title: "Cluster", cell: (row) => <b>{row.name}</b> },
          { title: "Health", cell: (row) => <StatusBadge status={!row.ready ? "not ready" : row.problem ? "warning" : "ready"} /> },
          { title: "Kubernetes", cell: (row) => row.version },
          { title: "Reached", cell: (row) => (row.links === undefined ? "directly" : `by a connector, ${plural(row.links, "link")}`) },
          { title: "Synced", cell: (row) => row.resources !== undefined && `${row.resourcesSynced} of ${row.resources} kinds` },
          { title: "Stock", cell: (row) => row.pools > 0 && <StockBar {...row.stock} /> },
          {
            title: "In use",
            isNumber: true,
            cell: (row) => <Anchor component={Link} href={withQuery("/sandboxes", { cluster: row.name })}>{formatCount(row.claimed)}</Anchor>,
          },
          { title: "Problem", wraps: true, cell: (row) => row.problem },
        ]}
      />
      {clusters.length === 1 && (
        <Empty title="The hub has no members" command="sandfleet clusters add --context CONTEXT">
          Add a cluster to spread pools over it, run a namespace's Pods in it, and search it.
        </Empty>
      )}
    </>
  );
}

function Services({ replicas, absent }: FleetStatus) {
  return (
    <>
      {absent.length > 0 && (
        <Alert color="red" m="md" icon={<TriangleAlert size={18} />}>
          No replica of {absent.join(" or ")} answers. sandfleet doctor says more.
        </Alert>
      )}
      <DataTable
        label="Services"
        rows={replicas}
        keyOf={(_, index) => index}
        columns={[
          { title: "Service", cell: (row) => <b>{row.service}</b> },
          { title: "Replica", cell: (row) => row.instance },
          { title: "Health", cell: (row) => <StatusBadge status={!row.ready ? "not ready" : row.problems.length ? "warning" : "ready"} /> },
          { title: "Role", cell: (row) => row.role },
          { title: "Shard", cell: (row) => row.shard || "–" },
          { title: "Version", cell: (row) => row.version },
          { title: "Cached", isNumber: true, cell: (row) => formatCount(row.cachedObjects) },
          { title: "Queued", isNumber: true, cell: (row) => formatCount(row.queued) },
          { title: "Retries", isNumber: true, cell: (row) => formatCount(row.retries) },
          { title: "Problem", wraps: true, cell: (row) => row.problems.map((problem, index) => <div key={index}>It {problem}</div>) },
        ]}
      />
    </>
  );
}

const PHASE_COLORS: Record<string, string> = { Ready: "teal", InProgress: "blue", Terminating: "gray", SomeFailed: "yellow" };
const STRATEGIES: Record<string, string> = { Remote: "in members", Local: "in the hub", LocalAndRemote: "in the hub or members" };

function Offloadings({ offloadings }: FleetStatus) {
  if (!offloadings.length) {
    return (
      <Empty title="No namespace is offloaded" command="sandfleet offload NAMESPACE">
        An offloaded namespace's Pods can run in member clusters.
      </Empty>
    );
  }
  return (
    <DataTable
      label="Offloaded namespaces"
      rows={offloadings}
      keyOf={(_, index) => index}
      columns={[
        { title: "Namespace", cell: (row) => <b>{row.namespace}</b> },
        { title: "Phase", cell: (row) => <StatusBadge status={row.phase} color={PHASE_COLORS[row.phase] ?? "red"} /> },
        { title: "Pods run", cell: (row) => STRATEGIES[row.strategy] ?? row.strategy },
        { title: "Members", wraps: true, cell: (row) => row.clusters.join(", ") },
        { title: "Its name there", cell: (row) => row.remoteNamespace },
        { title: "Problem", wraps: true, cell: (row) => row.problems.map((problem, index) => <div key={index}>{problem}</div>) },
      ]}
    />
  );
}
