// The first tab: charts of what the sandbox uses, and its fields.

import { Anchor, Badge, Group, SimpleGrid, Stack, Table, Text } from "@mantine/core";
import type { ReactNode } from "react";
import { Link } from "wouter";
import { useFeed, useViewer, withQuery } from "../../api";
import { Ago, formatBytes, formatDuration, Loaded, plural, Section, type Series, TimeChart } from "../../components";
import { labelsOf } from "../sandboxes/rows";
import { Inside } from "./Inside";
import { apiOf, type TabProps } from "./sandbox";

const KEPT_SAMPLES = 720;

interface Sample {
  timestampUnix: number;
  cpuCount: number;
  cpuUsedPct: number;
  memUsed: number;
  memTotal: number;
  diskUsed: number;
  diskTotal: number;
}

function joined(known: Sample[] = [], arrived: Sample[]): Sample[] {
  const samples = [...known];
  for (const sample of arrived) {
    if (sample.timestampUnix > (samples.at(-1)?.timestampUnix ?? 0)) samples.push(sample);
  }
  return samples.slice(-KEPT_SAMPLES);
}

function Charts({ sandbox }: TabProps) {
  const feed = useFeed<Sample[]>(`${apiOf(sandbox)}/usage`, joined);
  return (
    <Loaded feed={feed}>
      {(samples) => {
        const last = samples.at(-1);
        const chart = (title: string, color: string, field: keyof Sample, format: (value: number) => string, of?: string) => {
          const series: Series[] = [{ label: "Used", color, shape: "area", values: samples.map((each) => each[field]) }];
          return (
            <Section title={title} actions={<Text size="xs" c="dimmed">{of && `of ${of}`}</Text>}>
              <TimeChart label={title} times={samples.map((each) => each.timestampUnix)} {...{ series, format }} isBytes={format === formatBytes} height={150} />
            </Section>
          );
        };
        return (
          <SimpleGrid cols={{ base: 1, md: 3 }}>
            {chart("CPU", "indigo", "cpuUsedPct", (value) => `${+value.toFixed(1)}%`, last && plural(last.cpuCount, "core"))}
            {chart("Memory", "teal", "memUsed", formatBytes, last && formatBytes(last.memTotal))}
            {chart("Disk", "orange", "diskUsed", formatBytes, last && formatBytes(last.diskTotal))}
          </SimpleGrid>
        );
      }}
    </Loaded>
  );
}

function Fields({ title, fields }: { title: string; fields: [string, ReactNode][] }) {
  return (
    <Section title={title} flush>
      <Table layout="fixed" verticalSpacing={7}>
        <Table.Tbody>
          {fields.filter(([, value]) => value).map(([name, value]) => (
            <Table.Tr key={name}>
              <Table.Th scope="row" w={130} style={{ whiteSpace: "normal", overflowWrap: "anywhere" }}>
                {name}
              </Table.Th>
              <Table.Td style={{ overflowWrap: "anywhere" }}>{value}</Table.Td>
            </Table.Tr>
          ))}
        </Table.Tbody>
      </Table>
    </Section>
  );
}

export function OverviewTab({ sandbox }: TabProps) {
  const { isAdmin } = useViewer();
  const { batch, forkedFrom, size, pauseWhenIdleSeconds: idle } = sandbox;
  const isOver = sandbox.state === "ended";
  const ago = (time?: string) => time && <Ago time={time} />;
  const link = (text: string, href: string) => (
    <Anchor component={Link} href={href}>
      {text}
    </Anchor>
  );
  const labels = labelsOf(sandbox).map((label) => (
    <Badge key={label} component={Link} href={withQuery("/sandboxes", { labels: label })} color="gray" fw={500} style={{ cursor: "pointer", minWidth: 0 }}>
      {label}
    </Badge>
  ));
  const sizes = [size?.cpus && plural(size.cpus, "core"), size?.memoryBytes && formatBytes(size.memoryBytes)];
  const annotations = Object.entries(sandbox.annotations).map(([key, text]): [string, string] => [key, text.slice(0, 1000)]);
  return (
    <Stack>
      {!isOver && (
        <Inside sandbox={sandbox} what="use of resources">
          <Charts sandbox={sandbox} />
        </Inside>
      )}
      <SimpleGrid cols={{ base: 1, md: 2 }} style={{ alignItems: "start" }}>
        <Fields
          title="Details"
          fields={[
            ["Owner", sandbox.owner],
            ["Template", sandbox.template],
            ["Pool", sandbox.pool],
            ["Image", sandbox.image],
            ["Size", sizes.filter(Boolean).join(", ")],
            ["Object", `${sandbox.cluster}/${sandbox.namespace}/${sandbox.name}`],
            ["Address", sandbox.ip],
            ["Batch", batch && link(batch, withQuery(`/batches/${encodeURIComponent(batch)}`, { owner: isAdmin ? sandbox.owner : "" }))],
            ["Forked from", forkedFrom && link(forkedFrom, `/sandboxes/${encodeURIComponent(forkedFrom)}`)],
            ["From snapshot", sandbox.snapshot],
            ["Labels", labels.length > 0 && <Group gap={4}>{labels}</Group>],
          ]}
        />
        <Fields
          title="Lifetime"
          fields={[
            ["Claimed", ago(sandbox.claimedAt)],
            ["Restarted", ago(sandbox.restartedAt)],
            ["Paused", ago(sandbox.pausedAt)],
            ["Files saved", ago(sandbox.savedAt)],
            ["Pauses", ago(sandbox.pausesAt)],
            ["Ended", ago(sandbox.endedAt)],
            ["Reason", sandbox.reason],
            ["Expires", !isOver && ago(sandbox.expiresAt)],
            ["A pause keeps", !isOver && sandbox.pauseMode],
            ["When idle", !isOver && (idle ? `Pauses after ${formatDuration(idle)}` : "Runs on")],
            ["On a request", !isOver && sandbox.autoResume && "Resumes"],
          ]}
        />
        {annotations.length > 0 && <Fields title="Annotations" fields={annotations} />}
      </SimpleGrid>
    </Stack>
  );
}
