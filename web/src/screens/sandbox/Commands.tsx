// The commands tab: what runs and has run, and the output of one.

import { Anchor, Badge, Button, Group, Stack, Text, TextInput } from "@mantine/core";
import { ChevronRight, Play, Square } from "lucide-react";
import { type FormEvent, useState } from "react";
import { call, useFeed } from "../../api";
import { Ago, attempt, confirm, Empty, formatBytes, formatDuration, Loaded, useParam } from "../../components";
import { type Column, VirtualTable } from "../../components/VirtualTable";
import { apiOf, type Command, type TabProps } from "./sandbox";
import { Screen } from "./Screen";

const lineOf = ({ isShell, command }: Command) => {
  if (isShell) return "A terminal's shell";
  return command.replace(/^\/bin\/bash -l -c (?:'([^']*)'$|(?=[^']))/s, "$1");
};

function Outcome({ command: { exitCode, timedOut } }: { command: Command }) {
  if (exitCode === undefined) return <Badge variant="light">running</Badge>;
  const label = timedOut ? "timed out" : exitCode < 0 ? "killed" : `exit ${exitCode}`;
  return (
    <Badge variant="light" color={exitCode ? "red" : "teal"}>
      {label}
    </Badge>
  );
}

export function CommandsTab({ sandbox }: TabProps) {
  const api = `${apiOf(sandbox)}/commands`;
  const feed = useFeed<Command[]>(api);
  const [chosen, choose] = useParam("command");
  const [line, setLine] = useState("");
  const shown = feed.data?.find((command) => command.id === chosen);
  const path = `${api}/${encodeURIComponent(chosen)}`;

  function run(event: FormEvent) {
    event.preventDefault();
    attempt(async () => {
      choose((await call<{ id: string }>("POST", api, { command: line })).id);
      setLine((now) => (now === line ? "" : now));
    });
  }

  async function kill() {
    const message = "It is killed with all that it has started.";
    if (await confirm({ title: "Kill this command?", message, action: "Kill" })) {
      await attempt(() => call("DELETE", path));
    }
  }

  const columns: Column<Command>[] = [
    {
      key: "command",
      title: "Command",
      width: "minmax(100px, 1fr)",
      cell: (command) => (
        <Anchor component="button" display="block" maw="100%" ta="left" truncate ff="monospace" title={command.command} onClick={() => choose(command.id ?? "")}>
          {lineOf(command)}
        </Anchor>
      ),
    },
    { key: "outcome", title: "Outcome", width: "100px", cell: (command) => <Outcome command={command} /> },
    { key: "user", title: "User", width: "80px", from: 760, cell: (command) => command.user },
    { key: "started", title: "Started", width: "110px", from: 480, cell: (each) => <Ago time={each.startedAt} /> },
    {
      key: "took",
      title: "Took",
      width: "80px",
      from: 600,
      cell: ({ startedAt, endedAt }) =>
        startedAt && endedAt && formatDuration((Date.parse(endedAt) - Date.parse(startedAt)) / 1000),
    },
    { key: "output", title: "Output", width: "80px", from: 680, cell: (command) => formatBytes(command.outputBytes) },
  ];
  return (
    <Stack>
      <form onSubmit={run}>
        <Group gap="xs" wrap="nowrap">
          <TextInput
            aria-label="Command"
            placeholder="A line for bash, such as ls -la"
            leftSection={<ChevronRight size={16} />}
            flex={1}
            styles={{ input: { fontFamily: "var(--mantine-font-family-monospace)" } }}
            spellCheck={false}
            autoComplete="off"
            value={line}
            onChange={(event) => setLine(event.target.value)}
          />
          <Button type="submit" leftSection={<Play size={15} />} disabled={!line.trim()}>
            Run
          </Button>
        </Group>
      </form>
      <Loaded feed={feed}>
        {(commands) =>
          commands.length ? (
            <VirtualTable
              label="Commands"
              rows={commands}
              columns={columns}
              keyOf={(command) => command.id ?? String(command.pid)}
              isSelected={(command) => command.id === chosen}
              maxHeight={chosen ? "215px" : "60dvh"}
            />
          ) : (
            <Empty title="No command has run in the last hour">
              Run one above. Those of your programs show here too, with their output.
            </Empty>
          )
        }
      </Loaded>
      {chosen && (
        <Stack gap="xs">
          <Group justify="space-between" wrap="nowrap" mih={30}>
            <Text size="sm" ff="monospace" truncate>
              {shown ? `$ ${lineOf(shown)}` : chosen}
            </Text>
            {shown && shown.exitCode === undefined && (
              <Button size="xs" variant="light" color="red" flex="none" leftSection={<Square size={12} />} onClick={kill}>
                Kill
              </Button>
            )}
          </Group>
          <Screen path={`${path}/stream`} takesInput={false} height="max(220px, calc(100dvh - 560px))" />
        </Stack>
      )}
    </Stack>
  );
}
