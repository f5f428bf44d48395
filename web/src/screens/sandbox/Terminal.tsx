// The terminal tab. Looking at it starts no shell, since a shell counts as use.

import { Button, Group, SegmentedControl, Stack, Text } from "@mantine/core";
import { Plus, SquareTerminal, X } from "lucide-react";
import { useEffect } from "react";
import { call, useFeed } from "../../api";
import { attempt, confirm, Empty, Loaded, useParam } from "../../components";
import { apiOf, type Command, type TabProps } from "./sandbox";
import { Screen } from "./Screen";

const MAX_OFFERED = 8;

export function TerminalTab({ sandbox }: TabProps) {
  const api = apiOf(sandbox);
  const commands = useFeed<Command[]>(`${api}/commands`);
  const [chosen, choose] = useParam("shell");
  const running = (commands.data ?? [])
    .flatMap(({ id, isShell, exitCode }) => (id && isShell && exitCode === undefined ? [id] : []))
    .slice(0, MAX_OFFERED);
  const newest = running[0];
  useEffect(() => void (!chosen && newest && choose(newest)), [chosen, newest]);

  const open = () =>
    attempt(async () => choose((await call<{ id: string }>("POST", `${api}/terminals`, { size: [100, 30] })).id));
  const path = `${api}/commands/${encodeURIComponent(chosen)}`;
  async function close() {
    const message = "Its shell is killed, with all that the shell has started.";
    if (await confirm({ title: "Close this terminal?", message, action: "Kill the shell" })) {
      await attempt(() => call("DELETE", path));
    }
  }

  if (!chosen) {
    return (
      <Loaded feed={commands}>
        {() => (
          <Empty title="No terminal is open" command={`sandfleet shell ${sandbox.id}`}>
            <Stack align="center" gap="sm">
              <Text inherit>A shell runs on when you leave this page, and you find it here again.</Text>
              <Button leftSection={<SquareTerminal size={16} />} onClick={open}>
                Open a terminal
              </Button>
            </Stack>
          </Empty>
        )}
      </Loaded>
    );
  }
  const shells = running.toReversed().map((value, index) => ({ value, label: `Shell ${index + 1}` }));
  const hasChoice = running.some((id) => id !== chosen);
  return (
    <Stack gap="xs">
      <Screen path={`${path}/stream`} takesInput height="max(260px, calc(100dvh - 280px))" />
      <Group gap="xs">
        {hasChoice && <SegmentedControl aria-label="Shells" size="xs" data={shells} value={chosen} onChange={choose} />}
        <Button size="xs" variant="default" leftSection={<Plus size={14} />} onClick={open}>
          New terminal
        </Button>
        {running.includes(chosen) && (
          <Button size="xs" variant="default" leftSection={<X size={14} />} onClick={close}>
            Close terminal
          </Button>
        )}
        {sandbox.pauseWhenIdleSeconds && (
          <Text size="xs" c="dimmed">
            A shell that is left at its prompt ends by itself, so that the sandbox can pause when idle.
          </Text>
        )}
      </Group>
    </Stack>
  );
}
