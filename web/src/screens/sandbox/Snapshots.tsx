// The tab of the snapshots that were taken of the sandbox, and of its forks.

import { ActionIcon, Anchor, Button, Group, NumberInput, Stack, Text, TextInput } from "@mantine/core";
import { Camera, GitFork, Trash2 } from "lucide-react";
import { type FormEvent, useState } from "react";
import { Link } from "wouter";
import { type ApiError, call, useFeed, useViewer } from "../../api";
import { Ago, attempt, confirm, Empty, formatBytes, Loaded, Section, StatusBadge } from "../../components";
import { type Column, VirtualTable } from "../../components/VirtualTable";
import { Failures, sandboxes } from "../sandboxes/actions";
import { type Claimed, ClaimDialog, randomName } from "../sandboxes/ClaimDialog";
import { DEFAULT_ORDER, sorted, useRows } from "../sandboxes/rows";
import { COLUMNS } from "../sandboxes/Sandboxes";
import { apiOf, has, type TabProps } from "./sandbox";

interface Snapshot {
  id: string;
  name?: string;
  state: string;
  sizeBytes: number;
  createdAt: string;
  expiresAt?: string;
}

export function SnapshotsTab({ sandbox }: TabProps) {
  const { isAdmin } = useViewer();
  const obstacle = !has(sandbox, "agent")
    ? "This sandbox does not run the agent, which saves its files."
    : isAdmin
      ? "Only its owner can make one."
      : sandbox.state !== "running" && "Only a running sandbox can be copied.";
  return (
    <Stack>
      <Snapshots sandbox={sandbox} obstacle={obstacle} />
      <Forks sandbox={sandbox} obstacle={obstacle} />
    </Stack>
  );
}

/** `obstacle` says why no new one can be made. */
type Props = TabProps & { obstacle: string | false };

function useSubmit(work: () => Promise<unknown>) {
  const [isBusy, setBusy] = useState(false);
  async function submit(event: FormEvent) {
    event.preventDefault();
    setBusy(true);
    await attempt(work);
    setBusy(false);
  }
  return [isBusy, submit] as const;
}

function Snapshots({ sandbox, obstacle }: Props) {
  const { isAdmin } = useViewer();
  const path = `${apiOf(sandbox)}/snapshots`;
  const feed = useFeed<Snapshot[]>(path);
  const [name, setName] = useState("");
  const [claiming, setClaiming] = useState<string>();
  const [isBusy, submit] = useSubmit(async () => {
    const body = { id: randomName("web"), name: name || null };
    try {
      await call("POST", path, body);
    } catch (error) {
      if (!name || (error as ApiError).code !== "conflict") throw error;
      const message = "Another snapshot has this name. Claims that give it will get this sandbox's files instead.";
      if (!(await confirm({ title: `Move the name ${name}?`, message, action: "Move the name" }))) return;
      await call("POST", path, { ...body, moveName: true });
    }
    setName("");
  });

  async function remove({ id, name }: Snapshot) {
    const message = "No sandbox can be claimed from it afterwards.";
    if (await confirm({ title: `Delete the snapshot ${name ?? id}?`, message, action: "Delete" })) {
      await attempt(call("DELETE", `/api/snapshots/${id}`));
    }
  }

  const buttonsOf = (snapshot: Snapshot) =>
    !isAdmin && (
      <Group gap={4} wrap="nowrap" justify="flex-end">
        <Button size="compact-xs" variant="default" disabled={snapshot.state !== "ready"} onClick={() => setClaiming(snapshot.id)}>
          Claim
        </Button>
        <ActionIcon variant="subtle" color="gray" aria-label={`Delete ${snapshot.name ?? snapshot.id}`} onClick={() => remove(snapshot)}>
          <Trash2 size={16} />
        </ActionIcon>
      </Group>
    );
  const columns: Column<Snapshot>[] = [
    { key: "name", title: "Snapshot", width: "minmax(80px, 1fr)", cell: (each) => <span title={each.id}>{each.name ?? each.id}</span> },
    { key: "state", title: "State", width: "96px", from: 380, cell: (each) => <StatusBadge status={each.state} /> },
    { key: "size", title: "Size", width: "80px", from: 480, cell: (each) => formatBytes(each.sizeBytes) },
    { key: "taken", title: "Taken", width: "100px", from: 600, cell: (each) => <Ago time={each.createdAt} /> },
    { key: "expires", title: "Expires", width: "100px", from: 720, cell: (each) => <Ago time={each.expiresAt} /> },
    { key: "buttons", title: "", width: "96px", cell: buttonsOf },
  ];
  const form = !obstacle && (
    <Group component="form" gap="xs" onSubmit={submit}>
      <TextInput aria-label="Name of the snapshot" placeholder="Name (optional)" w={160} value={name} onChange={(event) => setName(event.target.value)} />
      <Button type="submit" variant="default" leftSection={<Camera size={15} />} loading={isBusy}>
        Take a snapshot
      </Button>
    </Group>
  );
  return (
    <Section title="Snapshots" description="Copies of its files, from which new sandboxes can be claimed" actions={form}>
      {claiming && <ClaimDialog snapshot={claiming} onClose={() => setClaiming(undefined)} />}
      <Loaded feed={feed}>
        {(rows) =>
          rows.length ? (
            <VirtualTable label="Snapshots" {...{ rows, columns }} keyOf={(each) => each.id} maxHeight="40dvh" />
          ) : (
            <Empty title="It has no snapshots">{obstacle || "Take one to keep its files as they are now."}</Empty>
          )
        }
      </Loaded>
    </Section>
  );
}

function Forks({ sandbox, obstacle }: Props) {
  const feed = useRows({ forkedFrom: sandbox.id, owner: sandbox.owner });
  const [count, setCount] = useState<number | string>(1);
  const [made, setMade] = useState<Claimed>();
  const [isBusy, submit] = useSubmit(async () =>
    setMade(await call<Claimed>("POST", `${apiOf(sandbox)}/forks`, { id: randomName("fork"), count: Number(count) })),
  );
  const form = !obstacle && (
    <Group component="form" gap="xs" onSubmit={submit}>
      <NumberInput aria-label="Number of forks" w={80} min={1} max={100} allowDecimal={false} value={count} onChange={setCount} />
      <Button type="submit" variant="default" leftSection={<GitFork size={15} />} loading={isBusy}>
        Fork
      </Button>
    </Group>
  );
  const columns = [COLUMNS.claim, COLUMNS.state, COLUMNS.cluster, COLUMNS.claimed, COLUMNS.expires];
  return (
    <Section title="Forks" description="Sandboxes that began with its files" actions={form}>
      <Stack gap="xs">
        {sandbox.forkedFrom && (
          <Text size="sm">
            This sandbox is itself a fork of{" "}
            <Anchor component={Link} href={`/sandboxes/${encodeURIComponent(sandbox.forkedFrom)}/snapshots`}>
              {sandbox.forkedFrom}
            </Anchor>
            .
          </Text>
        )}
        {!!made?.failures.length && (
          <Failures title={`Could not make ${sandboxes(made.failures.length)}`} failures={made.failures} onClose={() => setMade(undefined)} />
        )}
        <Loaded feed={feed}>
          {({ byId }) =>
            byId.size ? (
              <VirtualTable label="Forks" rows={sorted([...byId.values()], DEFAULT_ORDER)} columns={columns} keyOf={(row) => row.id} maxHeight="40dvh" />
            ) : (
              <Empty title="It has no forks">{obstacle || "Fork it to try several things from where it is now."}</Empty>
            )
          }
        </Loaded>
      </Stack>
    </Section>
  );
}
