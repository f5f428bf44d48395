import { Anchor, Badge, Button, Group } from "@mantine/core";
import { Link, useLocation } from "wouter";
import { call, useFeed, useViewer } from "../../api";
import { Ago, attempt, Command, confirm, DataTable, Loaded, Page, Section, StatusBadge } from "../../components";
import { type BuildInfo, durationOf, pathOf, sizeOf } from "./data";

interface TagInfo {
  tag: string;
  readyBuild?: string;
}

export function Template({ params: { namespace, owner, name } }: { params: Record<"namespace" | "owner" | "name", string> }) {
  const feed = useFeed<{ builds: BuildInfo[]; tags: TagInfo[] }>(`/api${pathOf("templates", namespace, owner, name)}`);
  const [{ isAdmin }, [, navigate]] = [useViewer(), useLocation()];
  const served = feed.data?.tags.filter((each) => each.readyBuild).map((each) => each.tag) ?? [];

  async function remove() {
    const message = "All its builds and their warm sandboxes go with it. This cannot be undone.";
    if (!(await confirm({ title: `Delete the template ${name}?`, message, action: "Delete" }))) return;
    if (await attempt(call("DELETE", `/api/templates/${encodeURIComponent(name)}`), `Deleted ${name}.`)) navigate("/pools");
  }

  return (
    <Page
      title={name}
      crumbs={[{ label: "Pools and templates", href: "/pools" }]}
      description={`A template of ${owner} in ${namespace}`}
      actions={!isAdmin && feed.data && <Button color="red" variant="light" size="xs" onClick={remove}>Delete</Button>}
    >
      <Loaded feed={feed}>
        {({ builds, tags }) => (
          <Section title="Builds" description="A claim gets the build that has its tag." flush>
            <DataTable
              label="Builds"
              rows={builds}
              keyOf={(build) => build.id}
              columns={[
                { title: "Build", cell: ({ id }) => <Anchor component={Link} href={pathOf("builds", namespace, owner, id)} fw={500}>{id.slice(0, 8)}</Anchor> },
                { title: "State", cell: (build) => <StatusBadge status={build.state} /> },
                {
                  title: "Tags",
                  cell: ({ id }) => (
                    <Group gap={4}>
                      {tags.filter((each) => each.readyBuild === id).map(({ tag }) => <Badge key={tag}>{tag}</Badge>)}
                    </Group>
                  ),
                },
                { title: "Size", cell: sizeOf },
                { title: "Started", cell: (build) => <Ago time={build.createdAt} /> },
                { title: "Took", cell: durationOf },
                { title: "Outcome", wraps: true, cell: (build) => build.message ?? (build.step ? `At step ${build.step}` : build.image) },
              ]}
            />
          </Section>
        )}
      </Loaded>
      {!isAdmin && served.length > 0 && (
        <Section title="Claim a sandbox of it">
          <Command>{`sandfleet claim -n ${namespace} --template ${name}${served.includes("default") ? "" : `:${served[0]}`}`}</Command>
        </Section>
      )}
    </Page>
  );
}
