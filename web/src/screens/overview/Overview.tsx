import { Anchor, Group, Paper, SimpleGrid, Text, Title } from "@mantine/core";
import { Link } from "wouter";
import { useViewer } from "../../api";
import { formatShare, Loaded, Page, plural, StatusBadge } from "../../components";
import { claimsOf, type PoolSummary, usePools } from "../pools/data";
import { NoPools, StockChart, Totals, Trouble, Waiting, WindowControl } from "../pools/parts";
import { Problems } from "./Problems";

const CHARTS_SHOWN = 12;

export function Overview() {
  const feed = usePools();
  return (
    <Page title="Overview" actions={<WindowControl />}>
      <Problems pools={feed.isStale ? undefined : feed.data?.pools} />
      <Loaded feed={feed}>
        {(data) => (
          <>
            <Totals {...data} />
            <Waiting waiting={data.waiting} />
            {!data.pools.length && <Paper withBorder><NoPools /></Paper>}
            <SimpleGrid cols={{ base: 1, md: Math.min(data.pools.length, 2) }} spacing="md">
              {foremost(data.pools).map((pool) => (
                <PoolCard key={pool.key} pool={pool} noHistory={feed.noHistory} />
              ))}
            </SimpleGrid>
            {data.pools.length > CHARTS_SHOWN && (
              <Text size="sm" c="dimmed">
                These are the pools in most trouble, and then the busiest.{" "}
                <Anchor component={Link} href="/pools">See all {plural(data.pools.length, "pool")}.</Anchor>
              </Text>
            )}
            <Trouble />
          </>
        )}
      </Loaded>
    </Page>
  );
}

/** Those that matter most, by name, so that the cards stay in place while claims come and go. */
function foremost(pools: PoolSummary[]): PoolSummary[] {
  const inTrouble = (pool: PoolSummary) => Number(pool.problems.length > 0 || pool.waiting > 0);
  const claims = (pool: PoolSummary) => claimsOf([pool.activity]).all;
  const chosen = new Set(pools.toSorted((a, b) => inTrouble(b) - inTrouble(a) || claims(b) - claims(a)).slice(0, CHARTS_SHOWN));
  return pools.filter((pool) => chosen.has(pool));
}

function PoolCard({ pool, noHistory }: { pool: PoolSummary; noHistory?: string }) {
  const { isAdmin } = useViewer();
  const claims = claimsOf([pool.activity]);
  return (
    <Paper component="section" aria-label={`Pool ${pool.name}`} withBorder px="md" py="sm" miw={0}>
      <Group justify="space-between" gap="xs" mb={4}>
        <Group gap="xs" miw={0}>
          <Title order={2} fz={15}>
            <Anchor component={Link} href={pool.href} c="inherit">
              {pool.name}
            </Anchor>
          </Title>
          {isAdmin && <Text size="xs" c="dimmed">{pool.namespace}</Text>}
          <StatusBadge status={pool.status} />
        </Group>
        <Text size="xs" c="dimmed">
          {pool.available} of {pool.desired} ready{claims.all > 0 && ` · ${formatShare(claims.warm, claims.all)} served warm`}
        </Text>
      </Group>
      <StockChart pool={pool} height={160} noHistory={noHistory} />
    </Paper>
  );
}
