import { Anchor, Group, Paper, Stack, Text, ThemeIcon, Title } from "@mantine/core";
import { CircleCheck, TriangleAlert } from "lucide-react";
import { useState } from "react";
import { Link } from "wouter";
import { useFeed, useViewer } from "../../api";
import { plural } from "../../components";
import type { FleetStatus } from "../fleet/data";
import type { PoolSummary } from "../pools/data";

interface Problem {
  subject: string;
  href: string;
  message: string;
}

const SHOWN_AT_FIRST = 6;

function ofFleet({ absent, clusters, replicas, offloadings }: FleetStatus): Problem[] {
  const about = (subject: string, href: string, messages: (string | undefined)[]) =>
    messages.flatMap((message) => (message ? [{ subject, href, message }] : []));
  return [
    ...absent.flatMap((name) => about(`Service ${name}`, "/fleet/services", ["No replica answers, and claims need it."])),
    ...clusters.flatMap((each) => about(`Cluster ${each.name}`, "/fleet", [each.problem])),
    ...replicas.flatMap((each) => about(`Service ${each.service}`, "/fleet/services", each.problems.slice(0, 1).map((problem) => `It ${problem}`))),
    ...offloadings.flatMap((each) => about(`Namespace ${each.namespace}`, "/fleet/offloading", each.problems.slice(0, 1))),
  ];
}

function ofPool({ name, href, problems, activity }: PoolSummary): Problem[] {
  const limit = activity?.autoscaler?.problem;
  return [
    ...problems.map((message) => ({ subject: `Pool ${name}`, href, message })),
    ...(limit && !limit.startsWith("Suspended") ? [{ subject: `Autoscaler of ${name}`, href, message: limit }] : []),
  ];
}

/** Without `pools`, as while no claimer answers, it still shows the administrator what is wrong with the fleet. */
export function Problems({ pools }: { pools?: PoolSummary[] }) {
  const { isAdmin } = useViewer();
  const fleet = useFeed<FleetStatus>(isAdmin ? "/api/fleet" : null);
  const [showsAll, setShowsAll] = useState(false);
  const problems = [...(fleet.data ? ofFleet(fleet.data) : []), ...(pools ?? []).flatMap(ofPool)];

  if (!problems.length) {
    const isKnown = pools && (!isAdmin || (fleet.data && !fleet.isStale));
    return (
      <Group gap={8} mih={22} role="status" c="var(--mantine-color-teal-light-color)" wrap="nowrap">
        {isKnown && <CircleCheck size={16} />}
        {isKnown && `Nothing is wrong with any ${isAdmin ? "pool, cluster or service" : "of your pools"}.`}
      </Group>
    );
  }
  return (
    <Paper component="section" aria-label="Problems" p="md" bg="var(--mantine-color-red-light)">
      <Group gap="sm" align="flex-start" wrap="nowrap">
        <ThemeIcon color="red" size={24}>
          <TriangleAlert size={14} />
        </ThemeIcon>
        <Stack gap={6} miw={0}>
          <Title order={2} fz={15} lh="24px">
            {plural(problems.length, "problem")}
          </Title>
          {problems.slice(0, showsAll ? undefined : SHOWN_AT_FIRST).map(({ subject, href, message }, index) => (
            <Text key={index} size="sm">
              <Anchor component={Link} href={href} fw={600} c="inherit" underline="always" mr={6}>
                {subject}
              </Anchor>{" "}
              {message}
            </Text>
          ))}
          {!showsAll && problems.length > SHOWN_AT_FIRST && (
            <Anchor component="button" ta="left" onClick={() => setShowsAll(true)}>
              Show all
            </Anchor>
          )}
        </Stack>
      </Group>
    </Paper>
  );
}
