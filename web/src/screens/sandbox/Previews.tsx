// The previews tab. A sandbox's page opens in a tab of its own, and only when the user asks for it.

import { Alert, Button, Code, CopyButton, Group, NumberInput, Paper, Stack, Text, TextInput } from "@mantine/core";
import { Copy, ExternalLink } from "lucide-react";
import { useEffect, useState } from "react";
import { call, useViewer } from "../../api";
import { Empty, Section, useParam } from "../../components";
import { apiOf, has, type TabProps } from "./sandbox";

const DEFAULT_PORT = "8000";

export function PreviewsTab({ sandbox }: TabProps) {
  const { isAdmin } = useViewer();
  const [givenPort, setPort] = useParam("port");
  const [path, setPath] = useParam("page");
  const port = givenPort || DEFAULT_PORT;
  const [answer, setAnswer] = useState<{ url?: string; problem?: string }>({});
  const forward = has(sandbox, "agent") ? `sandfleet port-forward ${sandbox.id} ${Number(port)}` : undefined;

  useEffect(() => {
    if (!sandbox.previews || isAdmin || sandbox.state === "ended") return;
    let isCurrent = true;
    setAnswer({});
    call<{ url: string }>("POST", `${apiOf(sandbox)}/preview`, { port: Number(port), path }).then(
      (reply) => isCurrent && setAnswer(reply),
      (error: Error) => isCurrent && setAnswer({ problem: error.message }),
    );
    return () => void (isCurrent = false);
  }, [sandbox.id, sandbox.previews, sandbox.state, port, path]);

  if (sandbox.state === "ended") return <Empty title="This sandbox has ended">Its previews went with it.</Empty>;
  if (isAdmin) return <Empty title="Only its owner can see its previews">Ask {sandbox.owner} for an address.</Empty>;
  if (!sandbox.previews) {
    return (
      <Empty title="This sandbox was claimed without previews" command={forward}>
        Choose previews when you claim, and each port gets an address.
        {forward && " You can still forward a port of this one to your machine:"}
      </Empty>
    );
  }
  const isPublic = sandbox.previews === "public";
  return (
    <Section title={isPublic ? "Public previews" : "Private previews"}>
      <Stack>
        <Text size="sm" c="dimmed">
          {isPublic
            ? "Anybody who has an address can open it. The page is the sandbox's own, and opens in a new tab."
            : "A request needs the sandbox's preview token in the header E2B-Traffic-Access-Token, which a browser does not send."}
          {sandbox.autoResume && " Opening it resumes a paused sandbox."}
        </Text>
        <Group align="end">
          <NumberInput
            label="Port"
            w={110}
            min={1}
            max={65535}
            allowDecimal={false}
            hideControls
            placeholder={DEFAULT_PORT}
            value={givenPort}
            onChange={(value) => setPort(String(value))}
          />
          <TextInput label="Path" placeholder="/" flex={1} value={path} onChange={(event) => setPath(event.target.value)} />
        </Group>
        {answer.problem && <Alert color="red">{answer.problem}</Alert>}
        {answer.url && (
          <Paper withBorder p="sm">
            <Group justify="space-between">
              <Text ff="monospace" size="sm" style={{ overflowWrap: "anywhere" }}>
                {answer.url}
              </Text>
              <Group gap="xs">
                <CopyButton value={answer.url}>
                  {({ copied, copy }) => (
                    <Button variant="default" leftSection={<Copy size={15} />} onClick={copy}>
                      {copied ? "Copied" : "Copy"}
                    </Button>
                  )}
                </CopyButton>
                {isPublic && (
                  <Button component="a" href={answer.url} target="_blank" rel="noopener noreferrer" leftSection={<ExternalLink size={15} />}>
                    Open
                  </Button>
                )}
              </Group>
            </Group>
          </Paper>
        )}
        {!isPublic && forward && (
          <Text size="sm">
            To see it in your browser, forward the port: <Code>{forward}</Code>
          </Text>
        )}
      </Stack>
    </Section>
  );
}
