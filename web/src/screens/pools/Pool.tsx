import { Alert, Button, Code, Group, Paper } from "@mantine/core";
import { ArrowDown, ArrowUp, TriangleAlert } from "lucide-react";
import { Link } from "wouter";
import { withQuery } from "../../api";
import { Ago, DataTable, Empty, formatCount, formatDuration, Loaded, Page, Section, sentence, StatusBadge } from "../../components";
import { type Autoscaler, isRollingOut, type PoolInfo, type PoolSummary, statusOf, usePools } from "./data";
import { StockBar, StockChart, Totals, Trouble, Waiting, WindowControl } from "./parts";

export function Pool({ params }: { params: { namespace: string; name: string } }) {
  const feed = usePools(params);
  const pool = feed.data?.pools[0];
  return (
    <Page
      title={params.name}
      crumbs={[{ label: "Pools and templates", href: "/pools" }]}
      badge={pool && <StatusBadge status={pool.status} />}
      description={`A pool in ${params.namespace}${pool?.owner ? `, for ${pool.owner} alone` : ""}`}
      actions={
        <>
          <WindowControl />
          <Button component={Link} href={withQuery("/sandboxes", { pool: params.name })} variant="default" size="xs">
            Its sandboxes
          </Button>
        </>
      }
    >
      <Loaded feed={feed}>
        {(data) =>
          pool ? (
            <>
              {pool.problems.map((problem) => (
                <Alert key={problem} color="red" icon={<TriangleAlert size={18} />}>{problem}</Alert>
              ))}
              <Totals {...data} />
              <Waiting waiting={data.waiting} />
              <Section title="Stock and demand">
                <StockChart pool={pool} height={220} noHistory={feed.noHistory} />
              </Section>
              <Rollout pool={pool} />
              {pool.activity && <Decisions pool={pool} autoscaler={pool.activity.autoscaler} />}
              <Trouble namespace={pool.namespace} pool={pool.name} />
            </>
          ) : (
            <Paper withBorder>
              <Empty title="There is no such pool">It may have been deleted. A template's pool shows only while it is in use.</Empty>
            </Paper>
          )
        }
      </Loaded>
    </Page>
  );
}

function Rollout({ pool }: { pool: PoolSummary }) {
  return (
    <Section title="Rollout" description="Refills come from the last good revision until a new one has proved itself." flush>
      <DataTable
        label="Rollout"
        rows={pool.places}
        keyOf={(place) => place.cluster}
        columns={[
          { title: "Cluster", cell: (place) => place.cluster },
          { title: "Status", cell: (place) => <StatusBadge status={statusOf([place])} /> },
          { title: "Stock", cell: (place) => <StockBar {...place} /> },
          { title: "Starting", isNumber: true, cell: (place) => formatCount(place.starting) },
          { title: "In use", isNumber: true, cell: (place) => formatCount(place.claimed) },
          { title: "Up to date", cell: (place) => `${Math.min(place.updated, place.available)} of ${place.available}` },
          { title: "Revision", cell: (place) => <Revision place={place} /> },
        ]}
      />
    </Section>
  );
}

function Revision({ place }: { place: PoolInfo }) {
  if (!place.revision) return null;
  return (
    <>
      {isRollingOut(place) && <><Code>{place.lastGoodRevision}</Code> to </>}
      <Code>{place.revision}</Code>
    </>
  );
}

function Decisions({ pool, autoscaler }: { pool: PoolSummary; autoscaler?: Autoscaler }) {
  if (!autoscaler) {
    return (
      <Section title="Autoscaler" flush>
        <Empty title="Its size is fixed" command={`kubectl -n ${pool.namespace} scale sandboxset ${pool.name} --replicas ${pool.desired + 5}`}>
          The administrator can change it, or apply a PoolAutoscaler so that it follows the demand.
        </Empty>
      </Section>
    );
  }
  const { minReplicas, maxReplicas, policies, readySeconds, problem, resizes } = autoscaler;
  const by = policies.length ? `, by ${policies.join(" and ")}` : "";
  const start = readySeconds ? ` A sandbox takes ${formatDuration(readySeconds)} to get ready.` : "";
  return (
    <Section title="Autoscaler" description={`It keeps from ${minReplicas} to ${maxReplicas} sandboxes warm${by}.${start}`} flush>
      {problem && <Alert color="yellow" mx="md" my="xs" py="xs">{problem}</Alert>}
      {resizes.length ? (
        <DataTable
          label="The autoscaler's decisions"
          rows={resizes}
          keyOf={(resize) => resize.at}
          columns={[
            { title: "When", cell: (resize) => <Ago time={resize.at} /> },
            {
              title: "Size",
              cell: ({ before, after }) => (
                <Group gap={6} wrap="nowrap">
                  {after < before ? <ArrowDown size={14} /> : <ArrowUp size={14} />} {before} to {after}
                </Group>
              ),
            },
            { title: "Reason", cell: (resize) => resize.reason },
            { title: "Why", wraps: true, cell: (resize) => sentence(resize.message) },
          ]}
        />
      ) : (
        <Empty title="It has not changed the size lately">Its decisions show here as it makes them.</Empty>
      )}
    </Section>
  );
}
