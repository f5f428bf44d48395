// Releasing, pausing and resuming any number of sandboxes, and showing which of them failed.

import { Alert, Anchor, Button, Group, Progress, ScrollArea, Stack, Text } from "@mantine/core";
import { notifications } from "@mantine/notifications";
import { Pause, Play, Trash2, TriangleAlert } from "lucide-react";
import { useRef, useState } from "react";
import { Link } from "wouter";
import { call, useViewer } from "../../api";
import { confirm, plural } from "../../components";

const AT_ONCE = 48;
const FAILURES_AT_FIRST = 50;

export type Verb = "release" | "pause" | "resume";
const DOING = { release: "Releasing", pause: "Pausing", resume: "Resuming" };
const DONE = { release: "Released", pause: "Paused", resume: "Resumed" };

export interface Target {
  id: string;
  claim: string;
  state: string;
}

export interface Failure {
  id: string;
  code: string;
  message: string;
  name?: string;
}

interface Run {
  verb: Verb;
  targets: Target[];
  tried: number;
  failures: Failure[];
  isOver: boolean;
}

export const sandboxes = (count: number) => plural(count, "sandbox");
const named = (targets: Target[]) => (targets.length === 1 ? targets[0]!.claim : sandboxes(targets.length));

async function failuresOf(verb: Verb, targets: Target[], acceptDataLoss: boolean): Promise<Failure[]> {
  const ids = targets.map((target) => target.id);
  const body = { verb, sandboxes: ids, acceptDataLoss };
  const failures = await call<{ failures: Failure[] }>("POST", "/api/sandbox-actions", body).then(
    (reply) => reply.failures,
    (error: Error) => ids.map((id) => ({ id, code: "unavailable", message: error.message })),
  );
  return failures.map((failure) => ({ ...failure, name: targets[ids.indexOf(failure.id)]?.claim }));
}

function isWanted(verb: Verb, targets: Target[], acceptDataLoss: boolean) {
  const whose = targets.length === 1 ? "Its" : "Their";
  if (verb === "release") {
    const message = `${whose} processes, files and volumes are deleted for good. Snapshots stay.`;
    return confirm({ title: `Release ${named(targets)}?`, message, action: "Release" });
  }
  if (!acceptDataLoss) return true;
  const message = `${whose} files that cannot be kept are lost for good.`;
  return confirm({ title: `Lose files of ${named(targets)}?`, message, action: `Lose them and ${verb}` });
}

export function useActions() {
  const [run, setRun] = useState<Run>();
  const isStopped = useRef(false);

  async function perform(verb: Verb, targets: Target[], acceptDataLoss = false) {
    if (!(await isWanted(verb, targets, acceptDataLoss))) return;
    let state: Run = { verb, targets, tried: 0, failures: [], isOver: false };
    isStopped.current = false;
    while (state.tried < targets.length && !isStopped.current) {
      setRun(state);
      const some = targets.slice(state.tried, state.tried + AT_ONCE);
      const failures = [...state.failures, ...(await failuresOf(verb, some, acceptDataLoss))];
      state = { ...state, tried: state.tried + some.length, failures };
    }
    setRun(state.failures.length ? { ...state, isOver: true } : undefined);
    if (!state.failures.length) {
      notifications.show({ color: "teal", message: `${DONE[verb]} ${named(targets.slice(0, state.tried))}` });
    }
  }

  const stop = () => void (isStopped.current = true);
  return { run, perform, stop, dismiss: () => setRun(undefined) };
}

type Actions = ReturnType<typeof useActions>;

/** Each button acts on those of the targets that are in a state for it. */
export function ActionButtons({ actions, targets }: { actions: Actions; targets: Target[] }) {
  const { isAdmin } = useViewer();
  const busy = actions.run?.isOver === false ? actions.run.verb : undefined;
  const button = (verb: Verb, label: string, Icon: typeof Play, those: Target[]) =>
    those.length > 0 && (
      <Button
        variant={verb === "release" ? "light" : "default"}
        color={verb === "release" ? "red" : undefined}
        leftSection={<Icon size={15} />}
        loading={busy === verb}
        disabled={!!busy}
        onClick={() => actions.perform(verb, those)}
      >
        {targets.length > 1 ? `${label} ${those.length.toLocaleString()}` : label}
      </Button>
    );
  const inState = (...states: string[]) => targets.filter((target) => states.includes(target.state));
  return (
    <>
      {!isAdmin && button("pause", "Pause", Pause, inState("running", "unreachable"))}
      {!isAdmin && button("resume", "Resume", Play, inState("paused"))}
      {button("release", "Release", Trash2, targets)}
    </>
  );
}

export function ActionOutcome({ actions }: { actions: Actions }) {
  const { run } = actions;
  if (!run || (!run.isOver && run.targets.length <= AT_ONCE)) return null;
  if (!run.isOver) {
    return (
      <Group role="status" wrap="nowrap">
        <Text size="sm">
          {DOING[run.verb]}: {run.tried.toLocaleString()} of {run.targets.length.toLocaleString()}
        </Text>
        <Progress aria-label="Progress" flex={1} value={(100 * run.tried) / run.targets.length} animated />
        <Button size="xs" variant="default" onClick={actions.stop}>
          Stop
        </Button>
      </Group>
    );
  }
  const losing = new Set(run.failures.filter((each) => each.code === "data_loss").map((each) => each.id));
  const lossy = run.targets.filter((target) => losing.has(target.id));
  const title = `Could not ${run.verb} ${run.failures.length.toLocaleString()} of ${sandboxes(run.tried)}`;
  return (
    <Failures title={title} failures={run.failures} onClose={actions.dismiss}>
      {lossy.length > 0 && (
        <Button size="xs" color="red" w="fit-content" onClick={() => actions.perform(run.verb, lossy, true)}>
          Accept the loss for {sandboxes(lossy.length)}
        </Button>
      )}
    </Failures>
  );
}

interface FailuresProps {
  title: string;
  failures: Failure[];
  onClose?: () => void;
  children?: React.ReactNode;
}

export function Failures({ title, failures, onClose, children }: FailuresProps) {
  const [shown, setShown] = useState(FAILURES_AT_FIRST);
  const closing = onClose && { withCloseButton: true, closeButtonLabel: "Dismiss", onClose };
  return (
    <Alert color="red" title={title} icon={<TriangleAlert size={18} />} {...closing}>
      <Stack gap="xs">
        <ScrollArea.Autosize mah={180} type="auto">
          {failures.slice(0, shown).map(({ id, name, message }) => (
            <Text key={id} size="sm" style={{ overflowWrap: "anywhere" }}>
              {name ? (
                <Anchor component={Link} href={`/sandboxes/${id}`} inherit fw={600}>
                  {name}
                </Anchor>
              ) : (
                <b>{id}</b>
              )}
              : {message}
            </Text>
          ))}
          {failures.length > shown && (
            <Anchor component="button" size="sm" onClick={() => setShown(shown + 10 * FAILURES_AT_FIRST)}>
              Show more
            </Anchor>
          )}
        </ScrollArea.Autosize>
        {children}
      </Stack>
    </Alert>
  );
}
