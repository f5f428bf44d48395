// The form that claims one sandbox, or a batch.

import { Alert, Button, Checkbox, Group, Modal, NumberInput, Select } from "@mantine/core";
import { SimpleGrid, Stack, TagsInput, TextInput } from "@mantine/core";
import { type FormEvent, useEffect, useState } from "react";
import { useLocation } from "wouter";
import { call } from "../../api";
import { type Failure, Failures, sandboxes } from "./actions";

export interface Claimed {
  sandboxes: string[];
  failures: Failure[];
}

interface Pool {
  name: string;
  available: number;
}

export const LIFETIMES = [
  { value: "600", label: "10 minutes" },
  { value: "3600", label: "1 hour" },
  { value: "28800", label: "8 hours" },
  { value: "86400", label: "1 day" },
  { value: "604800", label: "7 days" },
];
const PREVIEWS = [
  { value: "public", label: "Public: anybody with the link" },
  { value: "private", label: "Private: needs the preview token" },
];
const IDLE_SECONDS = 600;

export function randomName(prefix: string): string {
  const bytes = crypto.getRandomValues(new Uint8Array(4));
  return `${prefix}-${Array.from(bytes, (byte) => byte.toString(16).padStart(2, "0")).join("")}`;
}

/** With a `snapshot`, the sandboxes start from that. */
export function ClaimDialog({ snapshot, onClose }: { snapshot?: string; onClose: () => void }) {
  const [, navigate] = useLocation();
  const [pools, setPools] = useState<Pool[]>();
  const [templates, setTemplates] = useState<string[]>([]);
  const [origin, setOrigin] = useState<string | null>(snapshot ? `snapshot/${snapshot}` : null);
  // A form that is sent twice has the same name, and so claims once.
  const [name, setName] = useState(() => randomName("web"));
  const [count, setCount] = useState<number | string>(1);
  const [lifetime, setLifetime] = useState<string | null>(null);
  const [previews, setPreviews] = useState<string | null>(null);
  const [labels, setLabels] = useState<string[]>([]);
  const [rests, setRests] = useState(false);
  const [isBusy, setBusy] = useState(false);
  const [problem, setProblem] = useState<string>();
  const [partly, setPartly] = useState<Claimed>();

  useEffect(() => {
    if (snapshot) return;
    call<{ pools: Pool[] }>("GET", "/api/claimable").then(
      ({ pools }) => {
        setPools(pools);
        const first = pools.find((pool) => pool.available) ?? pools[0];
        if (first) setOrigin((chosen) => chosen ?? `pool/${first.name}`);
      },
      (error: Error) => setProblem(error.message),
    );
    call<string[]>("GET", "/api/claimable/templates").then(setTemplates, () => setTemplates([]));
  }, [snapshot]);

  async function submit(event: FormEvent) {
    event.preventDefault();
    const [kind = "pool", source] = (origin ?? "").split("/");
    const body = {
      [kind]: source,
      id: name,
      count: Number(count),
      lifetimeSeconds: lifetime && Number(lifetime),
      previews,
      labels: Object.fromEntries(labels.map((label) => [label.split("=")[0], label.split("=").slice(1).join("=")])),
      ...(rests && { pauseWhenIdleSeconds: IDLE_SECONDS, autoResume: true }),
    };
    setBusy(true);
    setProblem(undefined);
    setPartly(undefined);
    try {
      const claimed = await call<Claimed>("POST", "/api/sandboxes", body);
      if (claimed.failures.length) return setPartly(claimed);
      onClose();
      navigate(body.count === 1 ? `/sandboxes/${claimed.sandboxes[0]}` : `/sandboxes?batch=${name}`);
    } catch (error) {
      setProblem((error as Error).message);
    } finally {
      setBusy(false);
    }
  }

  const origins = [
    {
      group: "Pools",
      items: (pools ?? []).map(({ name, available }) => ({
        value: `pool/${name}`,
        label: `${name} (${available} warm)`,
      })),
    },
    { group: "Templates", items: templates.map((name) => ({ value: `template/${name}`, label: name })) },
  ];
  return (
    <Modal opened onClose={onClose} title={<b>{snapshot ? "Claim from this snapshot" : "Claim a sandbox"}</b>} size="lg">
      <form onSubmit={submit}>
        <Stack>
          {pools?.length === 0 && !templates.length && (
            <Alert>Your namespace has no pool yet. Ask your administrator for one, or build a template.</Alert>
          )}
          {!snapshot && (
            <Select label="Pool or template" data={origins} value={origin} onChange={setOrigin} allowDeselect={false} />
          )}
          <SimpleGrid cols={{ base: 1, xs: 2 }}>
            <TextInput
              label={Number(count) > 1 ? "Name of the batch" : "Name"}
              value={name}
              onChange={(event) => setName(event.target.value)}
              data-autofocus
            />
            <NumberInput label="How many" min={1} max={100} allowDecimal={false} value={count} onChange={setCount} />
            <Select label="Lifetime" placeholder="The pool's default" data={LIFETIMES} value={lifetime} onChange={setLifetime} />
            <Select label="Previews" placeholder="The pool's default" data={PREVIEWS} value={previews} onChange={setPreviews} />
          </SimpleGrid>
          <TagsInput label="Labels" placeholder="key=value" value={labels} onChange={setLabels} />
          <Checkbox
            label="Pause after 10 idle minutes, and resume on the next request"
            checked={rests}
            onChange={(event) => setRests(event.target.checked)}
          />
          {problem && <Alert color="red">{problem}</Alert>}
          {partly && (
            <Failures title={`Got ${partly.sandboxes.length} of ${sandboxes(Number(count))}`} failures={partly.failures} />
          )}
          <Group justify="flex-end">
            <Button variant="default" disabled={isBusy} onClick={onClose}>
              Cancel
            </Button>
            <Button type="submit" loading={isBusy} disabled={!origin}>
              Claim
            </Button>
          </Group>
        </Stack>
      </form>
    </Modal>
  );
}
