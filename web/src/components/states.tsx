import { ActionIcon, Alert, Badge, Center, Code, CopyButton, Group, Loader, Stack, Text } from "@mantine/core";
import { Check, CircleAlert, Copy } from "lucide-react";
import { type ReactNode, useSyncExternalStore } from "react";
import type { Feed } from "../api";
import { formatDuration, formatTime, sentence } from "./format";

export function Command({ children }: { children: string }) {
  return (
    <Group gap={4} wrap="nowrap" maw="100%">
      <Code px="sm" py={6} ta="left" style={{ overflowWrap: "anywhere" }}>
        {children}
      </Code>
      <CopyButton value={children}>
        {({ copied, copy }) => (
          <ActionIcon variant="subtle" color="gray" aria-label="Copy the command" onClick={copy}>
            {copied ? <Check size={14} /> : <Copy size={14} />}
          </ActionIcon>
        )}
      </CopyButton>
    </Group>
  );
}

/** Says that there is nothing, and what to do next. */
export function Empty({ title, command, children }: { title: string; command?: string; children?: ReactNode }) {
  return (
    <Stack align="center" gap={6} px="md" py="xl" ta="center">
      <Text fw={600} size="sm">
        {title}
      </Text>
      {children && (
        <Text component="div" size="sm" c="dimmed" maw={480}>
          {children}
        </Text>
      )}
      {command && <Command>{command}</Command>}
    </Stack>
  );
}

/** Shows a feed's data once there is any, and until then its error or a spinner. */
export function Loaded<T>({ feed, children }: { feed: Feed<T>; children: (data: T) => ReactNode }) {
  if (feed.data !== undefined) return children(feed.data);
  if (feed.error) {
    return (
      <Alert color={feed.isStale ? "gray" : "red"} icon={<CircleAlert size={18} />}>
        {sentence(feed.error.message)}
      </Alert>
    );
  }
  return (
    <Center py="xl">
      <Loader size="sm" role="progressbar" aria-label="Loading" />
    </Center>
  );
}

const STATUSES = {
  teal: ["running", "ready", "healthy", "full", "claimed", "fresh", "leader", "active", "warm"],
  blue: ["starting", "building", "filling", "rolling out", "warming", "pending"],
  yellow: ["paused", "waiting", "short", "warning", "stale"],
  red: ["unreachable", "error", "failed", "stuck", "unhealthy", "not ready", "empty"],
};

export function StatusBadge({ status, color }: { status: string; color?: string }) {
  const usual = Object.entries(STATUSES).find(([, statuses]) => statuses.includes(status))?.[0];
  return (
    <Badge color={color ?? usual ?? "gray"} leftSection={<span className="dot" />}>
      {status}
    </Badge>
  );
}

const ticking = new Set<() => void>();
setInterval(() => ticking.forEach((tick) => tick()), 1000);

function everySecond(tick: () => void) {
  ticking.add(tick);
  return () => void ticking.delete(tick);
}

/** A time as its distance from now, which stays up to date. */
export function Ago({ time }: { time?: string | number | null }) {
  const text = useSyncExternalStore(everySecond, () => {
    const seconds = Math.floor(Date.now() / 1000) - Math.floor(new Date(time ?? 0).getTime() / 1000);
    if (Math.abs(seconds) < 2) return "now";
    return seconds > 0 ? `${formatDuration(seconds)} ago` : `in ${formatDuration(-seconds)}`;
  });
  if (!time) return "–";
  return (
    <time dateTime={new Date(time).toISOString()} title={formatTime(time)} style={{ whiteSpace: "nowrap" }}>
      {text}
    </time>
  );
}
