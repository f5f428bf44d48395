// The timeline tab: what has happened to the sandbox, the latest first, and who did it.

import { Badge, Group, Paper, Text, Timeline } from "@mantine/core";
import { useFeed } from "../../api";
import { Ago, Empty, formatClock, Loaded } from "../../components";
import { apiOf, type TabProps } from "./sandbox";

const MAX_EVENTS = 500;
const TWIN_MILLISECONDS = 2000;
const COLORS = new Map([
  ["warning", "yellow"],
  ["error", "red"],
]);

interface Event {
  id: string;
  type: string;
  time: string;
  severity: string;
  data: { message: string; actor?: { kind: string; name?: string } };
}

function merged(known: Event[] = [], arrived: Event[]): Event[] {
  const byId = new Map([...known, ...arrived].map((event) => [event.id, event]));
  return [...byId.values()].sort((a, b) => Date.parse(b.time) - Date.parse(a.time)).slice(0, MAX_EVENTS);
}

const kindOf = ({ type }: Pick<Event, "type">) => type.split(".").at(-1)!;
const titleOf = (type: string) => kindOf({ type }).replaceAll("_", " ").replace(/^./, (first) => first.toUpperCase());

/** An act that has both an event and an audit event shows once, with who did it. */
function withoutTwins(events: Event[]): Event[] {
  const audits = new Set(events.filter((event) => event.data.actor));
  const others = events.filter((event) => !audits.has(event));
  const named = others.map((event) => {
    const isTwin = (audit: Event) =>
      [kindOf(audit), `sandbox_${kindOf(audit)}`].includes(kindOf(event)) &&
      Math.abs(Date.parse(audit.time) - Date.parse(event.time)) < TWIN_MILLISECONDS;
    const twin = [...audits].find(isTwin);
    return twin && audits.delete(twin) ? { ...event, data: { ...event.data, actor: twin.data.actor } } : event;
  });
  return merged(named, [...audits]);
}

export function TimelineTab({ sandbox }: TabProps) {
  const feed = useFeed<Event[]>(`${apiOf(sandbox)}/timeline`, merged);
  return (
    <Loaded feed={feed}>
      {(events) =>
        events.length ? (
          <Paper withBorder p="lg">
            <Timeline role="list" aria-label="Events" active={events.length} bulletSize={12} lineWidth={2}>
              {withoutTwins(events).map(({ id, type, time, severity, data: { message, actor } }, index) => (
                <Timeline.Item key={id} role="listitem" color={COLORS.get(severity)} mt={index ? "lg" : 0}>
                  <Group gap="xs" mt={-4}>
                    <Text size="sm" fw={600}>
                      {titleOf(type)}
                    </Text>
                    {COLORS.has(severity) && <Badge color={COLORS.get(severity)}>{severity}</Badge>}
                    {actor && <Badge color="gray">by {actor.kind} {actor.name}</Badge>}
                    <Text size="xs" c="dimmed" ml="auto">
                      {formatClock(time)} · <Ago time={time} />
                    </Text>
                  </Group>
                  <Text size="sm" c="dimmed" style={{ overflowWrap: "anywhere" }}>
                    {message}
                  </Text>
                </Timeline.Item>
              ))}
            </Timeline>
          </Paper>
        ) : (
          <Empty title="No event is kept of this sandbox">Its next pause, snapshot or denial will show here.</Empty>
        )
      }
    </Loaded>
  );
}
