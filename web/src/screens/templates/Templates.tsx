import { Anchor } from "@mantine/core";
import { Link } from "wouter";
import { useFeed, useViewer } from "../../api";
import { Ago, DataTable, Empty, Loaded, Section, sentence, StatusBadge } from "../../components";
import { type BuildInfo, pathOf, sizeOf } from "./data";

interface TemplateInfo {
  name: string;
  namespace: string;
  owner?: string;
  build: BuildInfo;
  newerBuild?: BuildInfo;
  buildCount: number;
  updatedAt: string;
}

export function Templates({ matches }: { matches: (...names: (string | undefined)[]) => boolean }) {
  const feed = useFeed<{ templates: TemplateInfo[]; problem?: string }>("/api/templates");
  return (
    <Section title="Templates" flush>
      <Loaded feed={feed}>
        {({ templates, problem }) => {
          const shown = templates.filter((each) => matches(each.name, each.namespace, each.owner));
          if (problem) return <Empty title="Templates cannot be shown" command="sandfleet doctor">{sentence(problem)}</Empty>;
          if (shown.length) return <TemplateTable templates={shown} />;
          if (templates.length) return <Empty title="No template matches">Change the filter, or clear it.</Empty>;
          return (
            <Empty title="There is no template yet" command="sandfleet template build my-env .">
              A template is your own environment. Build one in a folder with a Dockerfile, and follow its log here.
            </Empty>
          );
        }}
      </Loaded>
    </Section>
  );
}

function TemplateTable({ templates }: { templates: TemplateInfo[] }) {
  const viewer = useViewer();
  const href = (kind: string, of: TemplateInfo, name: string) => pathOf(kind, of.namespace, of.owner ?? viewer.owner!, name);
  const latest = (template: TemplateInfo) => template.newerBuild ?? template.build;
  return (
    <DataTable
      label="Templates"
      rows={templates}
      keyOf={(each) => href("templates", each, each.name)}
      columns={[
        { title: "Template", cell: (each) => <Anchor component={Link} href={href("templates", each, each.name)} fw={500}>{each.name}</Anchor> },
        viewer.isAdmin && { title: "Namespace", cell: (each) => each.namespace },
        viewer.isAdmin && { title: "Owner", cell: (each) => each.owner },
        { title: "Latest build", cell: (each) => <StatusBadge status={latest(each).state} /> },
        { title: "Log", cell: (each) => <Anchor component={Link} href={href("builds", each, latest(each).id)}>{latest(each).id.slice(0, 8)}</Anchor> },
        { title: "Image", wraps: true, cell: (each) => each.build.image },
        { title: "Size", cell: (each) => sizeOf(each.build) },
        { title: "Builds", isNumber: true, cell: (each) => each.buildCount },
        { title: "Updated", cell: (each) => <Ago time={each.updatedAt} /> },
      ]}
    />
  );
}
