import { Anchor, TextInput } from "@mantine/core";
import { Search } from "lucide-react";
import { Link } from "wouter";
import { useViewer } from "../../api";
import { DataTable, Empty, formatCount, formatShare, Loaded, Page, Section, StatusBadge, useParam } from "../../components";
import { Templates } from "../templates/Templates";
import { claimsOf, type PoolSummary, usePools, useWindow } from "./data";
import { NoPools, StockBar } from "./parts";

export function Pools() {
  const feed = usePools();
  const [filter, setFilter] = useParam("filter");
  const matches = (...names: (string | undefined)[]) => names.some((name) => name?.includes(filter.trim()));
  const search = (
    <TextInput
      type="search"
      aria-label="Filter by name"
      placeholder="Filter by name"
      leftSection={<Search size={15} />}
      value={filter}
      onChange={(event) => setFilter(event.currentTarget.value)}
    />
  );
  return (
    <Page title="Pools and templates" actions={search}>
      <Section title="Pools" flush>
        <Loaded feed={feed}>
          {({ pools }) =>
            pools.length ? <PoolTable pools={pools.filter((pool) => matches(pool.name, pool.namespace, pool.owner))} /> : <NoPools />
          }
        </Loaded>
      </Section>
      <Templates matches={matches} />
    </Page>
  );
}

function PoolTable({ pools }: { pools: PoolSummary[] }) {
  const [{ isAdmin }, span] = [useViewer(), useWindow()];
  if (!pools.length) return <Empty title="No pool matches">Change the filter, or clear it.</Empty>;
  return (
    <DataTable
      label="Pools"
      rows={pools}
      keyOf={(pool) => pool.key}
      columns={[
        { title: "Pool", cell: (pool) => <Anchor component={Link} href={pool.href} fw={500}>{pool.name}</Anchor> },
        isAdmin && { title: "Namespace", cell: (pool) => pool.namespace },
        isAdmin && pools.some((pool) => pool.owner) && { title: "Owner", cell: (pool) => pool.owner },
        { title: "Status", cell: (pool) => <StatusBadge status={pool.status} /> },
        { title: "Stock", cell: (pool) => <StockBar {...pool} /> },
        { title: "In use", isNumber: true, cell: (pool) => formatCount(pool.claimed) },
        { title: "Waiting", isNumber: true, cell: (pool) => formatCount(pool.waiting) },
        { title: `Warm, ${span.name}`, isNumber: true, cell: (pool) => warmShare(pool) },
        { title: "Size", cell: ({ activity }) => sizing(activity?.autoscaler) },
        pools.some((pool) => pool.places.length > 1) && { title: "Clusters", isNumber: true, cell: (pool) => pool.places.length },
      ]}
    />
  );
}

function warmShare(pool: PoolSummary): string {
  const { warm, all } = claimsOf([pool.activity]);
  return formatShare(warm, all);
}

function sizing(autoscaler?: { minReplicas: number; maxReplicas: number }): string {
  return autoscaler ? `autoscaled, ${autoscaler.minReplicas} to ${autoscaler.maxReplicas}` : "fixed";
}
