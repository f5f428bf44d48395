// The network tab: the sandbox's rules, and what they have denied.

import { Alert, Button, Code, Group, SimpleGrid, Stack, Switch, TagsInput, Text } from "@mantine/core";
import { type FormEvent, useState } from "react";
import { call, useFeed, useViewer } from "../../api";
import { Ago, Empty, Loaded, Section } from "../../components";
import { type Column, VirtualTable } from "../../components/VirtualTable";
import { apiOf, has, type Rules, type TabProps } from "./sandbox";

interface Denial {
  protocol: string;
  host?: string;
  address?: string;
  port?: number;
  source: string;
  count: number;
  lastAt: string;
}

const EVERYWHERE = "0.0.0.0/0";
const SOURCES = new Map([
  ["allowInternetAccess", "The internet is off"],
  ["denyOut", "Your denied ranges"],
  ["boundary", "The administrator"],
]);

export function NetworkTab({ sandbox }: TabProps) {
  const { isAdmin } = useViewer();
  const [edits, setEdits] = useState<Rules>();
  const [isBusy, setBusy] = useState(false);
  const [problem, setProblem] = useState<string>();
  const [applied, setApplied] = useState<{ rules?: Rules; over?: Rules }>();
  if (!has(sandbox, "firewall")) {
    return (
      <Empty title="This sandbox has no firewall">
        So it has neither rules nor a list of denials, and only its namespace's NetworkPolicy limits it. Claim from a
        pool that has spec.firewall.
      </Empty>
    );
  }
  // The reply to a change is ahead of the feed, until that next speaks.
  const current = applied && applied.over === sandbox.network ? applied.rules : sandbox.network;
  // A change replaces all rules, so those that the form has not touched are sent again.
  const rules = { ...current, ...edits };
  const edit = (changes: Rules) => setEdits({ ...edits, ...changes });
  const readOnly = isAdmin || sandbox.state === "ended";

  async function apply(event: FormEvent) {
    event.preventDefault();
    setBusy(true);
    setProblem(undefined);
    try {
      const changed = await call<{ network?: Rules }>("PUT", `${apiOf(sandbox)}/network`, rules);
      setApplied({ rules: changed.network, over: sandbox.network });
      setEdits(undefined);
    } catch (error) {
      setProblem((error as Error).message);
    } finally {
      setBusy(false);
    }
  }

  const list = (field: "allowOut" | "denyOut", label: string, description: string, placeholder: string) => (
    <TagsInput
      {...{ label, description, readOnly }}
      placeholder={readOnly ? undefined : placeholder}
      splitChars={[",", " "]}
      value={rules[field] ?? []}
      onChange={(value) => edit({ [field]: value })}
    />
  );
  const allow = (name: string) => edit({ allowOut: [...new Set([...(rules.allowOut ?? []), name])] });
  return (
    <Stack>
      <Section title="Rules">
        <form onSubmit={apply}>
          <Stack>
            <Switch
              label="Reach the internet"
              description="When this is off, the sandbox reaches only what is allowed below."
              disabled={readOnly}
              checked={rules.allowInternetAccess !== false && !rules.denyOut?.includes(EVERYWHERE)}
              onChange={({ target }) =>
                edit({ allowInternetAccess: target.checked, denyOut: rules.denyOut?.filter((range) => range !== EVERYWHERE) })
              }
            />
            <SimpleGrid cols={{ base: 1, sm: 2 }}>
              {list("allowOut", "Allowed", "Domains, wildcards, addresses and ranges", "*.example.com")}
              {list("denyOut", "Denied", "Addresses and ranges. An allow wins", "203.0.113.0/24")}
            </SimpleGrid>
            {!!rules.dnsServers?.length && <Text size="sm">Name servers: {rules.dnsServers.join(", ")}</Text>}
            {Object.entries(rules.rules ?? {}).map(([host, [rule]]) => (
              <Text key={host} size="sm">
                Requests to <Code>{host}</Code> get the headers {Object.keys(rule?.transform.headers ?? {}).join(", ")}.
              </Text>
            ))}
            {problem && <Alert color="red">{problem}</Alert>}
            {!readOnly && (
              <Group gap="xs">
                <Button type="submit" loading={isBusy} disabled={!edits}>
                  Apply
                </Button>
                {edits && (
                  <Button variant="default" onClick={() => (setEdits(undefined), setProblem(undefined))}>
                    Discard
                  </Button>
                )}
                <Text size="sm" c="dimmed" role="status">
                  {edits ? "Not applied yet" : applied && "These rules are in force"}
                </Text>
              </Group>
            )}
          </Stack>
        </form>
      </Section>
      <Section title="Denials">
        {sandbox.state === "running" || (sandbox.state === "paused" && sandbox.pauseMode === "memory") ? (
          <Denials path={`${apiOf(sandbox)}/denials`} allow={readOnly ? undefined : allow} />
        ) : (
          <Empty title="Its firewall is not running">The timeline still has its denials.</Empty>
        )}
      </Section>
    </Stack>
  );
}

function destinationOf({ host, address, port, protocol }: Denial): string {
  const name = host ?? address ?? "an unknown address";
  if (port === undefined || protocol === "dns") return name;
  return name.includes(":") ? `[${name}]:${port}` : `${name}:${port}`;
}

function Denials({ path, allow }: { path: string; allow?: (name: string) => void }) {
  const feed = useFeed<{ denials: Denial[]; dropped: number }>(path);
  const allowing = ({ host, address, source }: Denial, name = host ?? address) =>
    allow &&
    name &&
    ["allowInternetAccess", "denyOut"].includes(source) && (
      <Button size="compact-xs" variant="default" aria-label={`Allow ${name}`} onClick={() => allow(name)}>
        Allow
      </Button>
    );
  const columns: Column<Denial>[] = [
    { key: "to", title: "Destination", width: "minmax(100px, 2fr)", cell: destinationOf },
    { key: "protocol", title: "Protocol", width: "70px", from: 640, cell: (each) => each.protocol },
    { key: "by", title: "Denied by", width: "1fr", from: 480, cell: ({ source }) => SOURCES.get(source) ?? source },
    { key: "count", title: "Times", width: "56px", cell: (each) => each.count.toLocaleString() },
    { key: "last", title: "Last", width: "100px", from: 560, cell: (each) => <Ago time={each.lastAt} /> },
    { key: "allow", title: "", width: "64px", cell: (each) => allowing(each) },
  ];
  const keyOf = (each: Denial) => [each.protocol, each.host, each.address, each.port, each.source].join(" ");
  return (
    <Loaded feed={feed}>
      {({ denials, dropped }) => (
        <Stack gap="xs">
          {denials.length ? (
            <VirtualTable label="Denials" rows={denials} columns={columns} keyOf={keyOf} maxHeight="50dvh" />
          ) : (
            <Empty title="Nothing has been denied">A connection that a rule stops shows here, with that rule.</Empty>
          )}
          {dropped > 0 && <Text size="sm">{dropped.toLocaleString()} more are not listed.</Text>}
        </Stack>
      )}
    </Loaded>
  );
}
