// A batch's report: its summary, the plot of its waits, and a row for each claim.

import { Alert, Anchor, Button, Chip, CopyButton, Grid, Group, SimpleGrid, Stack, Text, TextInput } from "@mantine/core";
import { Boxes, Copy, Download, Search, TriangleAlert } from "lucide-react";
import { useMemo } from "react";
import { Link } from "wouter";
import { download, useFeed, withQuery } from "../../api";
import { Ago, Empty, formatBytes, formatCount, formatDuration, formatShare, Loaded, Page, plural } from "../../components";
import { Section, sentence, Stat, StatusBadge, useParam } from "../../components";
import { type Column, VirtualTable } from "../../components/VirtualTable";
import { type Summary, VerdictBar, VERDICTS, warmShareOf } from "./verdicts";
import { WaitPlot } from "./WaitPlot";

export interface Claim {
  claim: string;
  state: string;
  verdict: string;
  reason?: string;
  message?: string;
  runAgain: boolean;
  submittedAt?: string;
  waitSeconds?: number;
  warm?: boolean;
  cluster?: string;
  sandbox?: string;
  endedAt?: string;
  peak?: { memoryBytes: number; cpus: number };
}

interface Head {
  summary: Summary;
  incomplete: { reason: string; message: string }[];
  keptUntil: string | null;
}

interface Known {
  head: Head;
  claims: Map<string, Claim>;
  isComplete: boolean;
}

type News = { head?: Head; changed?: Claim[]; gone?: string[]; isComplete?: boolean };

function applied(known: Known | undefined, { changed = [], gone = [], ...rest }: News): Known {
  const claims = known?.claims ?? new Map<string, Claim>();
  for (const claim of changed) claims.set(claim.claim, claim);
  for (const id of gone) claims.delete(id);
  return { isComplete: false, ...known, ...rest, claims } as Known;
}

const AGAIN = "again";
const words = (reason: string) => reason.replaceAll("_", " ");
const byName = new Intl.Collator("en", { numeric: true }).compare;
const MEASURES = new Map<string, (claim: Claim) => number | undefined>([
  ["wait", (claim) => claim.waitSeconds],
  ["memory", (claim) => claim.peak?.memoryBytes],
  ["cpu", (claim) => claim.peak?.cpus],
]);

const COLUMNS: Column<Claim>[] = [
  {
    key: "claim",
    title: "Claim",
    width: "minmax(80px, 1fr)",
    isSortable: true,
    cell: ({ claim, sandbox }) =>
      sandbox ? (
        <Anchor component={Link} href={`/sandboxes/${sandbox}`} fw={500}>
          {claim}
        </Anchor>
      ) : (
        claim
      ),
  },
  {
    key: "verdict",
    title: "Verdict",
    width: "100px",
    cell: ({ verdict }) => <StatusBadge status={verdict} color={VERDICTS.find((each) => each.name === verdict)?.color} />,
  },
  {
    key: "reason",
    title: "Reason",
    width: "minmax(70px, 2fr)",
    cell: ({ reason, state, message }) => (
      <span title={message}>
        {words(reason ?? state)} <Text span inherit c="dimmed">{message}</Text>
      </span>
    ),
  },
  { key: "wait", title: "Waited", width: "72px", from: 480, isSortable: true, cell: ({ waitSeconds }) => waitSeconds !== undefined && formatDuration(waitSeconds) },
  { key: "warm", title: "Start", width: "48px", from: 580, cell: ({ warm }) => warm !== undefined && (warm ? "warm" : "cold") },
  { key: "cluster", title: "Cluster", width: "80px", from: 1000, cell: (claim) => claim.cluster },
  { key: "ended", title: "Ended", width: "90px", from: 900, cell: (claim) => <Ago time={claim.endedAt} /> },
  { key: "memory", title: "Peak memory", width: "104px", from: 700, isSortable: true, cell: ({ peak }) => peak && formatBytes(peak.memoryBytes) },
  { key: "cpu", title: "Peak cores", width: "88px", from: 800, isSortable: true, cell: ({ peak }) => peak?.cpus.toFixed(2) },
];

export function Report({ params: { name } }: { params: { name: string } }) {
  const [owner] = useParam("owner");
  const path = withQuery(`/api/batches/${encodeURIComponent(name)}`, { owner });
  const feed = useFeed<Known, News>(path, applied);
  const keptUntil = feed.data?.head.keptUntil;
  const actions = feed.data && (
    <>
      <Button variant="default" component={Link} href={withQuery("/sandboxes", { batch: name, owner })} leftSection={<Boxes size={15} />}>
        Its sandboxes
      </Button>
      <Button leftSection={<Download size={15} />} onClick={() => download(path)}>
        Download CSV
      </Button>
    </>
  );
  const description = keptUntil && <>{owner && `${owner}'s batch. `}Its oldest rows go <Ago time={keptUntil} /></>;
  return (
    <Page title={name} crumbs={[{ label: "Batches", href: "/batches" }]} {...{ actions, description }}>
      {feed.error?.status === 404 ? (
        <Empty title="Nothing is kept of this batch">Its report shows here as soon as it has a claim.</Empty>
      ) : (
        <Loaded feed={feed}>{(known) => <Shown known={known} />}</Loaded>
      )}
    </Page>
  );
}

function Shown({ known }: { known: Known }) {
  const { summary, incomplete } = known.head;
  const claims = useMemo(() => [...known.claims.values()].sort((a, b) => byName(a.claim, b.claim)), [known]);
  const waits = summary.waitSeconds;
  const again = summary.runAgainCount;
  return (
    <>
      {incomplete.map(({ reason, message }) => (
        <Alert key={reason} color="yellow" py="xs" icon={<TriangleAlert size={18} />}>
          <b>This report may be incomplete.</b> {sentence(message)}
        </Alert>
      ))}
      <SimpleGrid cols={{ base: 2, md: 4 }}>
        <Stat label="Claims" value={formatCount(summary.claims)} hint={`${formatCount(summary.verdicts.pending)} still going on`} />
        <Stat label="To run again" value={formatCount(again)} color={again ? "red" : undefined} hint={`${formatShare(again, summary.claims)} of the claims`} />
        <Stat label="Served warm" value={warmShareOf(summary)} hint="A sandbox was ready" />
        <Stat
          label="Median wait"
          value={waits ? formatDuration(waits.p50) : "–"}
          hint={waits && `p90 ${formatDuration(waits.p90)} · p99 ${formatDuration(waits.p99)} · most ${formatDuration(waits.max)}`}
        />
      </SimpleGrid>
      <Grid align="stretch" styles={{ col: { display: "grid" } }}>
        <Grid.Col span={{ base: 12, md: 7 }}>
          <Section title="Waits" description="Each claim's wait, by how long after the first it was sent">
            <WaitPlot claims={claims} />
          </Section>
        </Grid.Col>
        <Grid.Col span={{ base: 12, md: 5 }}>
          <Verdicts summary={summary} />
        </Grid.Col>
      </Grid>
      <Claims claims={claims} isComplete={known.isComplete} />
    </>
  );
}

function Verdicts({ summary }: { summary: Summary }) {
  return (
    <Section title="Verdicts" description="Whose doing each end was">
      <Stack gap="sm">
        <VerdictBar summary={summary} size={12} />
        {VERDICTS.map(({ name, color, meaning }) => (
          <div key={name} role="group" aria-label={meaning}>
            <Group gap={8}>
              <span className="dot" style={{ color: `var(--mantine-color-${color}-6)` }} />
              <Text size="sm" flex={1}>
                {meaning}
              </Text>
              <b>{formatCount(summary.verdicts[name] ?? 0)}</b>
            </Group>
            <Text size="xs" c="dimmed" pl={15} mih={17}>
              {Object.entries(summary.reasons[name] ?? {}).map(([reason, count]) => `${formatCount(count)} ${words(reason)}`).join(" · ")}
            </Text>
          </div>
        ))}
      </Stack>
    </Section>
  );
}

function Claims({ claims, isComplete }: { claims: Claim[]; isComplete: boolean }) {
  const [[shown, show], [text, setText], [order, setOrder]] = [useParam("show"), useParam("q"), useParam("order", "claim")];
  const isOf = (kind: string) => (claim: Claim) => !kind || (kind === AGAIN ? claim.runAgain : claim.verdict === kind);
  const rows = useMemo(() => {
    const isFound = ({ claim, reason, cluster }: Claim) => `${claim} ${words(reason ?? "")} ${cluster ?? ""}`.includes(text);
    const [found, measure] = [claims.filter(isOf(shown)).filter(isFound), MEASURES.get(order.replace(/^-/, ""))];
    if (measure) found.sort((a, b) => (measure(a) ?? -1) - (measure(b) ?? -1));
    return order.startsWith("-") ? found.reverse() : found;
  }, [claims, shown, text, order]);
  const again = claims.filter(isOf(AGAIN)).map((claim) => claim.claim);
  return (
    <Stack gap="sm">
      <Group gap="xs" justify="space-between">
        <Group gap={6} role="group" aria-label="Claims to show">
          {["", AGAIN, ...VERDICTS.map((verdict) => verdict.name)].map((kind) => (
            <Chip key={kind} type="radio" name="show" variant="light" checked={kind === shown} onChange={() => show(kind)}>
              {kind === AGAIN ? "to run again" : kind || "all"} <b>&nbsp;{formatCount(claims.filter(isOf(kind)).length)}</b>
            </Chip>
          ))}
        </Group>
        <Group gap="xs">
          <TextInput aria-label="Search" placeholder="Claim or reason" w={160} leftSection={<Search size={15} />} value={text} onChange={(event) => setText(event.target.value)} />
          {again.length > 0 && (
            <CopyButton value={again.join("\n")}>
              {({ copied, copy }) => (
                <Button variant="default" leftSection={<Copy size={15} />} loading={!isComplete} onClick={copy}>
                  {copied ? `Copied ${plural(again.length, "id")}` : "Copy those to run again"}
                </Button>
              )}
            </CopyButton>
          )}
        </Group>
      </Group>
      {rows.length ? (
        <VirtualTable label="Claims" {...{ rows, order }} columns={COLUMNS} keyOf={(row) => row.claim} onOrder={setOrder} maxHeight="70dvh" />
      ) : (
        <Empty title={shown === AGAIN && !text ? "No claim needs to run again" : "No claim matches"}>Choose “all” to see the others.</Empty>
      )}
    </Stack>
  );
}
