import { Alert, Button, Text } from "@mantine/core";
import { TriangleAlert } from "lucide-react";
import { memo, useLayoutEffect, useRef } from "react";
import { call, useFeed, useViewer } from "../../api";
import { Ago, attempt, confirm, formatClock, formatCount, Loaded, Page, Section, StatusBadge } from "../../components";
import "./build.css";
import { type BuildInfo, durationOf, isUnfinished, pathOf, sizeOf } from "./data";

interface Entry {
  timestamp: string;
  level: string;
  message: string;
  step?: string;
}

interface Progress {
  build: BuildInfo;
  logs: Entry[];
  dropped?: number;
}

const ENTRIES_KEPT = 5000;
const COLOUR_CODES = /\x1b\[[0-9;?]*[A-Za-z]/g;

function extended(before: Progress | undefined, { build, logs }: Progress): Progress {
  const all = [...(before?.logs ?? []), ...logs];
  return { build, logs: all.slice(-ENTRIES_KEPT), dropped: (before?.dropped ?? 0) + Math.max(all.length - ENTRIES_KEPT, 0) };
}

export function Build({ params: { namespace, owner, id } }: { params: Record<"namespace" | "owner" | "id", string> }) {
  const feed = useFeed<Progress>(`/api${pathOf("builds", namespace, owner, id)}`, extended);
  const [{ isAdmin }, build] = [useViewer(), feed.data?.build];
  const template = build ? [{ label: build.template, href: pathOf("templates", namespace, owner, build.template) }] : [];

  async function cancel() {
    const message = "It stops, and counts as failed. The template's other builds stay as they are.";
    if (!(await confirm({ title: "Stop this build?", message, action: "Stop the build" }))) return;
    await attempt(call("POST", `/api/builds/${encodeURIComponent(id)}/cancel`));
  }

  return (
    <Page
      title={`Build ${id.slice(0, 8)}`}
      crumbs={[{ label: "Pools and templates", href: "/pools" }, ...template]}
      badge={build && <StatusBadge status={build.state} />}
      description={build && <>Started <Ago time={build.createdAt} />{build.finishedAt && `, took ${durationOf(build)}`} · {sizeOf(build)}</>}
      actions={!isAdmin && build && isUnfinished(build) && <Button color="red" variant="light" size="xs" onClick={cancel}>Stop</Button>}
    >
      {build?.message && (
        <Alert color="red" icon={<TriangleAlert size={18} />} title={build.step ? `Failed at step ${build.step}` : "Failed"}>
          {build.message}
        </Alert>
      )}
      <Loaded feed={feed}>{(progress) => <Log {...progress} />}</Loaded>
    </Page>
  );
}

/** It follows the end, unless the reader has scrolled up. */
function Log({ build, logs, dropped = 0 }: Progress) {
  const view = useRef<HTMLDivElement>(null);
  const isAtEnd = useRef(true);
  useLayoutEffect(() => void (isAtEnd.current && view.current!.scrollTo(0, view.current!.scrollHeight)), [logs]);
  return (
    <Section title="Log" description={dropped > 0 && `The first ${formatCount(dropped)} lines are left out. sandfleet template logs prints all.`}>
      <div
        ref={view}
        className="build-log"
        role="log"
        aria-label="The build's log"
        tabIndex={0}
        onScroll={({ currentTarget: box }) => (isAtEnd.current = box.scrollHeight - box.scrollTop - box.clientHeight < 24)}
      >
        {logs.map((entry, index) => <Line key={dropped + index} entry={entry} />)}
        {!logs.length && <Text inherit c="dimmed">{isUnfinished(build) ? "Waiting for its first line." : "The log is empty, or is no longer kept."}</Text>}
      </div>
    </Section>
  );
}

const Line = memo(({ entry }: { entry: Entry }) => (
  <div data-level={entry.level}>
    <span>{formatClock(entry.timestamp)}</span>
    <span>{entry.step}</span>
    <span>{entry.message.replace(COLOUR_CODES, "")}</span>
  </div>
));
