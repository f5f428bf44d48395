// A sandbox's page: its header, and a tab for each way of looking at it.

import { Alert, Anchor, Button, Menu, Tabs, Text } from "@mantine/core";
import { CircleAlert, CirclePause, CircleStop, Timer } from "lucide-react";
import type { ComponentType, ReactNode } from "react";
import { Link, useLocation } from "wouter";
import { call, useFeed, useViewer } from "../../api";
import { Ago, attempt, Empty, Loaded, Page, sentence, StatusBadge } from "../../components";
import { ActionButtons, ActionOutcome, useActions } from "../sandboxes/actions";
import { LIFETIMES } from "../sandboxes/ClaimDialog";
import { originOf } from "../sandboxes/rows";
import { CommandsTab } from "./Commands";
import { FilesTab } from "./Files";
import { NetworkTab } from "./Network";
import { OverviewTab } from "./Overview";
import { PreviewsTab } from "./Previews";
import { Inside } from "./Inside";
import { apiOf, ENDINGS, type Sandbox, type TabProps } from "./sandbox";
import { SnapshotsTab } from "./Snapshots";
import { TerminalTab } from "./Terminal";
import { TimelineTab } from "./Timeline";

const CRUMBS = [{ label: "Sandboxes", href: "/sandboxes" }];

/** `inside` names what a tab shows, if that comes from the sandbox's agent. */
const TABS: { name: string; label: string; Content: ComponentType<TabProps>; inside?: string }[] = [
  { name: "overview", label: "Overview", Content: OverviewTab },
  { name: "terminal", label: "Terminal", Content: TerminalTab, inside: "terminal" },
  { name: "files", label: "Files", Content: FilesTab, inside: "files" },
  { name: "commands", label: "Commands", Content: CommandsTab, inside: "commands" },
  { name: "previews", label: "Previews", Content: PreviewsTab },
  { name: "network", label: "Network", Content: NetworkTab },
  { name: "timeline", label: "Timeline", Content: TimelineTab },
  { name: "snapshots", label: "Snapshots and forks", Content: SnapshotsTab },
];

// After any other end, its Sandbox and its volumes stay until it is released.
const LEAVING_NOTHING = ["released", "expired", "deleted", "cluster_removed", "abandoned"];

const LOSSES = new Map([
  ["memory", "It has lost its processes"],
  ["changes", "It has lost its processes, and what it wrote since its last pause"],
  ["files", "It has lost its files outside volumes"],
]);

export function SandboxPage({ params }: { params: { id: string; tab?: string } }) {
  const feed = useFeed<Sandbox>(apiOf(params));
  if (feed.data) return <Shown key={params.id} sandbox={feed.data} tab={params.tab ?? "overview"} />;
  return (
    <Page title="Sandbox" crumbs={CRUMBS}>
      {feed.error?.status === 404 ? (
        <Empty title="There is no such sandbox">
          One that has ended is remembered for 24 hours. If it was in a batch, its{" "}
          <Anchor component={Link} href="/batches">
            report
          </Anchor>{" "}
          may still have it.
        </Empty>
      ) : (
        <Loaded feed={feed}>{() => null}</Loaded>
      )}
    </Page>
  );
}

function Shown({ sandbox, tab }: TabProps & { tab: string }) {
  const [{ isAdmin }, [, navigate], actions] = [useViewer(), useLocation(), useActions()];
  const { name, Content, inside } = TABS.find((each) => each.name === tab) ?? TABS[0];
  const extend = (lifetimeSeconds: number) =>
    attempt(call("POST", `${apiOf(sandbox)}/extend`, { lifetimeSeconds }), `Extended ${sandbox.claim}`);
  const isOver = sandbox.state === "ended";
  const buttons = !(isOver && LEAVING_NOTHING.includes(sandbox.reason ?? "")) && (
    <>
      {!isAdmin && !isOver && (
        <Menu position="bottom-end">
          <Menu.Target>
            <Button variant="default" leftSection={<Timer size={15} />}>
              Extend
            </Button>
          </Menu.Target>
          <Menu.Dropdown>
            <Menu.Label>Keep it for at least</Menu.Label>
            {LIFETIMES.map(({ value, label }) => (
              <Menu.Item key={value} onClick={() => extend(Number(value))}>
                {label}
              </Menu.Item>
            ))}
          </Menu.Dropdown>
        </Menu>
      )}
      <ActionButtons actions={actions} targets={[sandbox]} />
    </>
  );
  const description = (
    <>
      <Text span inherit ff="monospace" fz="xs">
        {sandbox.id}
      </Text>{" "}
      · {originOf(sandbox)} in {sandbox.cluster}
      {!isOver && sandbox.expiresAt && <> · expires <Ago time={sandbox.expiresAt} /></>}
    </>
  );
  return (
    <Page title={sandbox.claim || sandbox.id} crumbs={CRUMBS} badge={<StatusBadge status={sandbox.state} />} description={description} actions={buttons}>
      <ActionOutcome actions={actions} />
      <Condition sandbox={sandbox} />
      <Tabs value={name} onChange={(next) => navigate(`/sandboxes/${sandbox.id}/${next}`)} activateTabWithKeyboard={false}>
        <Tabs.List className="tabs-in-a-row">
          {TABS.map((each) => (
            <Tabs.Tab key={each.name} value={each.name}>
              {each.label}
            </Tabs.Tab>
          ))}
        </Tabs.List>
        <Tabs.Panel value={name} pt="md">
          {inside ? (
            <Inside sandbox={sandbox} what={inside}>
              <Content sandbox={sandbox} />
            </Inside>
          ) : (
            <Content sandbox={sandbox} />
          )}
        </Tabs.Panel>
      </Tabs>
    </Page>
  );
}

/** What is worth knowing before anything else. */
function Condition({ sandbox }: TabProps) {
  const { state, reason, message, lost } = sandbox;
  const notice = (color: string, Icon: typeof Timer, title: ReactNode, text?: string) => (
    <Alert color={color} py="xs" icon={<Icon size={18} />} style={{ overflowWrap: "anywhere" }}>
      <b>{title}.</b> {text && sentence(text.slice(0, 2000))}
    </Alert>
  );
  if (state === "ended") {
    const color = ["released", "expired", "exited"].includes(reason ?? "") ? "gray" : "red";
    const how = ENDINGS.get(reason ?? "") ?? `It ended (${reason})`;
    const more = message?.toLowerCase() === how.toLowerCase() ? undefined : message;
    return notice(color, CircleStop, <>{how}{sandbox.endedAt && <> <Ago time={sandbox.endedAt} /></>}</>, more);
  }
  return (
    <>
      {message && notice(state === "unreachable" ? "red" : "gray", state === "paused" ? CirclePause : CircleAlert, `It is ${state}`, message)}
      {lost && notice("yellow", CircleAlert, LOSSES.get(lost.what) ?? `It has lost its ${lost.what}`, `the cause is ${lost.reason}`)}
    </>
  );
}
