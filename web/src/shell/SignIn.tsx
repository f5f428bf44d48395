import { Alert, Button, Center, Divider, Group, Paper, PasswordInput, Stack, Text, Title } from "@mantine/core";
import { Fragment, type ReactNode, useEffect, useState } from "react";
import { call } from "../api";
import { currentViewer, type Session, startSession, useSession } from "../api/session";
import { Command, sentence } from "../components";
import { Logo } from "./Logo";

function takeLink(): string | null {
  const link = new URLSearchParams(location.hash.slice(1)).get("sign-in");
  if (link) history.replaceState(null, "", location.pathname + location.search);
  return link;
}

const firstLink = takeLink();

/** Any owner can make a link, and a sandbox's page can redirect to it. Only the administrator can make theirs. */
function needsConsent({ viewer }: Session): boolean {
  const present = currentViewer();
  return !viewer.isAdmin && (viewer.owner !== present?.owner || viewer.namespace !== present?.namespace);
}

/** Shows its children only to somebody who has signed in. */
export function SignedIn({ children }: { children: ReactNode }) {
  const { session, ended } = useSession();
  const [isFollowing, setFollowing] = useState(firstLink !== null);
  const [offered, setOffered] = useState<Session>();
  const [failure, setFailure] = useState<string>();

  useEffect(() => {
    function follow(link: string | null) {
      if (link === null) return;
      setFailure(undefined);
      call<Session>("POST", "/api/session", { link })
        .then((next) => (needsConsent(next) ? setOffered(next) : startSession(next)), (error) => setFailure(error.message))
        .finally(() => setFollowing(false));
    }

    const followNext = () => follow(takeLink());
    follow(firstLink);
    addEventListener("hashchange", followNext);
    return () => removeEventListener("hashchange", followNext);
  }, []);

  if (isFollowing) return null;
  if (offered) return <Offer session={offered} onDone={() => setOffered(undefined)} />;
  if (session && !failure) return <Fragment key={session.token}>{children}</Fragment>;
  return <KeyForm problem={failure ?? ended} canGoBack={session !== null} onDone={() => setFailure(undefined)} />;
}

function Card({ title, children }: { title: string; children: ReactNode }) {
  useEffect(() => void (document.title = "Sign in · Sandfleet"), []);
  return (
    <Center mih="100dvh" p="md">
      <Paper withBorder shadow="sm" p="xl" w={420} radius="lg">
        <Stack>
          <Logo />
          <Title order={1} fz={20}>
            {title}
          </Title>
          {children}
        </Stack>
      </Paper>
    </Center>
  );
}

function Offer({ session, onDone }: { session: Session; onDone: () => void }) {
  const { owner, namespace } = session.viewer;
  return (
    <Card title={`Sign in as ${owner} in ${namespace}?`}>
      <Text size="sm" c="dimmed">
        Go on only if you asked for this link. Whoever made it can see what you type or upload.
      </Text>
      <Group grow>
        <Button variant="default" onClick={onDone}>
          Cancel
        </Button>
        <Button onClick={() => (startSession(session), onDone())}>Sign in</Button>
      </Group>
    </Card>
  );
}

function KeyForm({ problem, canGoBack, onDone }: { problem?: string; canGoBack: boolean; onDone: () => void }) {
  const [key, setKey] = useState("");
  const [refusal, setRefusal] = useState<string>();
  const [isBusy, setBusy] = useState(false);

  function submit(event: { preventDefault(): void }) {
    event.preventDefault();
    setBusy(true);
    call<Session>("POST", "/api/session", { key: key.trim() })
      .then((session) => (startSession(session), onDone()))
      .catch((error) => setRefusal(sentence(error.message)))
      .finally(() => setBusy(false));
  }

  return (
    <Card title="Sign in">
      {problem && <Alert color="yellow">{sentence(problem)}</Alert>}
      <Stack component="form" onSubmit={submit} gap="sm">
        <PasswordInput
          label="API key"
          placeholder="e2b_…"
          autoFocus
          value={key}
          error={refusal}
          onChange={(event) => setKey(event.currentTarget.value)}
        />
        <Button type="submit" loading={isBusy}>
          Sign in
        </Button>
        {canGoBack && (
          <Button variant="default" onClick={onDone}>
            Stay signed in as before
          </Button>
        )}
      </Stack>
      <Divider label="or print a link that signs in" />
      <Stack gap={4} align="center">
        <Command>sandfleet console</Command>
        <Text size="xs" c="dimmed">
          The administrator adds --admin.
        </Text>
      </Stack>
    </Card>
  );
}
