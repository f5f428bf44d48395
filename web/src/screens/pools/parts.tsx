import { Anchor, Center, Group, Progress, SegmentedControl, SimpleGrid, Text } from "@mantine/core";
import { Link } from "wouter";
import { useFeed, useViewer, withQuery } from "../../api";
import { Ago, DataTable, Empty, formatCount, formatShare, plural, Section, sentence } from "../../components";
import { type Series, Stat, StatusBadge, TimeChart } from "../../components";
import { type Activity, claimsOf, poolHref, type PoolSummary, sum, useWindow, type WaitingClaims, WINDOWS } from "./data";

const FEWEST_STEPS = 12;

export function WindowControl() {
  const { name, setName } = useWindow();
  return <SegmentedControl aria-label="Time span" size="xs" value={name} onChange={setName} data={Object.keys(WINDOWS)} />;
}

export function NoPools() {
  return (
    <Empty title="There is no pool yet" command="kubectl apply -f deploy/examples/python-pool.yaml">
      A pool keeps sandboxes warm, so that a claim is answered at once. The administrator applies one, as in this example
      from Sandfleet's repository. Building a template makes one too.
    </Empty>
  );
}

export function Totals({ pools, activities, waiting }: { pools: PoolSummary[]; activities: Activity[]; waiting: WaitingClaims[] }) {
  const { words } = useWindow();
  const total = (field: "available" | "desired" | "claimed") => sum(pools.map((pool) => pool[field]));
  const [claims, waits] = [claimsOf(activities), sum(waiting.map((each) => each.count))];
  return (
    <SimpleGrid cols={{ base: 2, md: 4 }} spacing="md">
      <Stat label="Warm stock" value={formatCount(total("available"))} hint={`of ${formatCount(total("desired"))} wanted`} />
      <Stat
        label="Served warm"
        value={formatShare(claims.warm, claims.all)}
        hint={`of ${plural(claims.all, "claim")} in the last ${words}`}
      />
      <Stat
        label="Claims waiting"
        value={formatCount(waits)}
        color={waits ? "orange" : undefined}
        hint={waits ? <>the oldest came <Ago time={waiting[0].since} /></> : "for over a second"}
      />
      <Stat label="Sandboxes in use" value={formatCount(total("claimed"))} hint={`from ${plural(pools.length, "pool")}`} />
    </SimpleGrid>
  );
}

/** A line along the axis would only hide the others. */
function unlessFlat(value: number | null, step: number, all: (number | null)[]) {
  return value || all[step - 1] || all[step + 1] ? value : null;
}

export function StockChart({ pool, height, noHistory }: { pool: PoolSummary; height: number; noHistory?: string }) {
  const history = pool.activity?.history;
  if (!history) {
    return (
      <Center h={height} c="dimmed" ta="center">
        {noHistory && sentence(noHistory)}
      </Center>
    );
  }
  // A young history fills the chart too.
  const skipped = Math.max(Math.min(history.leastAvailable.findIndex((value) => value !== null), history.leastAvailable.length - FEWEST_STEPS), 0);
  const start = Date.parse(history.start) / 1000;
  const series: (Series | false)[] = [
    { label: "Cold claims", color: "orange", shape: "bars", values: history.cold },
    { label: "Warm claims", color: "indigo", shape: "bars", values: history.warm },
    { label: "Least stock", color: "teal", shape: "area", values: history.leastAvailable },
    { label: "Wanted", color: "gray", shape: "limit", isStepped: true, values: history.desired },
    history.waiting.some(Boolean) && { label: "Waiting", color: "red", values: history.waiting.map(unlessFlat) },
  ];
  return (
    <TimeChart
      label={`The stock of ${pool.name}, and its claims in each ${history.stepSeconds} s`}
      times={history.leastAvailable.map((_, step) => start + step * history.stepSeconds).slice(skipped)}
      series={series.filter((each) => each !== false).map((each) => ({ ...each, values: each.values.slice(skipped) }))}
      height={height}
      isCount
    />
  );
}

export function StockBar({ available, starting, desired }: { available: number; starting: number; desired: number }) {
  const whole = Math.max(desired, available + starting, 1);
  return (
    <Group gap="xs" wrap="nowrap">
      <Progress.Root w={72} size={6} aria-hidden>
        <Progress.Section value={(100 * available) / whole} color="teal.6" />
        <Progress.Section value={(100 * starting) / whole} color="blue.3" />
      </Progress.Root>
      {formatCount(available)} of {formatCount(desired)}
    </Group>
  );
}

export function Waiting({ waiting }: { waiting: WaitingClaims[] }) {
  const { isAdmin } = useViewer();
  if (!waiting.length) return null;
  return (
    <Section title="Claims that wait" flush>
      <DataTable
        label="Claims that wait"
        rows={waiting}
        keyOf={({ owner, namespace, pool, step }) => [owner, namespace, pool, step].join("/")}
        columns={[
          { title: "Pool", cell: (row) => <Anchor component={Link} href={poolHref(row.namespace, row.pool)}>{row.pool}</Anchor> },
          isAdmin && { title: "Owner", cell: (row) => row.owner },
          { title: "Claims", isNumber: true, cell: (row) => <b>{formatCount(row.count)}</b> },
          { title: "Oldest", cell: (row) => <><span title={row.claims.join(", ")}>{row.claims[0]}</span>, <Ago time={row.since} /></> },
          {
            title: "Why",
            wraps: true,
            cell: (row) => (
              <Text inherit lineClamp={2} title={row.cause}>
                {row.count > 1 ? "Each" : "It"} {row.message}. <Text span inherit c="dimmed">{row.cause}</Text>
              </Text>
            ),
          },
        ]}
      />
    </Section>
  );
}

interface TroubleEvent {
  id: string;
  time: string;
  type: string;
  severity: string;
  data: { message: string; namespace?: string; pool?: string; cluster?: string; owner?: string; sandbox?: string };
}

export function Trouble({ namespace, pool }: { namespace?: string; pool?: string }) {
  const [{ isAdmin }, { seconds, words }] = [useViewer(), useWindow()];
  const { data } = useFeed<TroubleEvent[]>(withQuery("/api/pools/trouble", { namespace, pool, seconds }));
  if (!data?.length) return null;
  return (
    <Section title="Warnings and errors" description={`The latest of the last ${words}`} flush>
      <DataTable
        label="Warnings and errors"
        rows={data}
        keyOf={(event) => event.id}
        columns={[
          { title: "When", cell: (event) => <Ago time={event.time} /> },
          { title: "Severity", cell: (event) => <StatusBadge status={event.severity} /> },
          { title: "Event", cell: (event) => event.type.split(".").at(-1)!.replaceAll("_", " ") },
          { title: "About", cell: (event) => <About {...event.data} /> },
          isAdmin && { title: "Owner", cell: (event) => event.data.owner },
          { title: "Message", wraps: true, cell: (event) => event.data.message },
        ]}
      />
    </Section>
  );
}

function About({ sandbox, namespace, pool, cluster }: TroubleEvent["data"]) {
  const href = sandbox ? `/sandboxes/${encodeURIComponent(sandbox)}` : namespace && pool && poolHref(namespace, pool);
  return href ? <Anchor component={Link} href={href}>{sandbox ?? pool}</Anchor> : (namespace ?? cluster);
}
