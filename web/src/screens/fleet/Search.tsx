import { Alert, Autocomplete, Button, Group, Paper, Stack, Text, TextInput } from "@mantine/core";
import { useEffect, useState } from "react";
import { useLocation, useSearch } from "wouter";
import { type ApiError, call, type Feed, withQuery } from "../../api";
import { DataTable, Empty, formatClock, Loaded, plural, sentence } from "../../components";

interface Found {
  columns: string[];
  rows: unknown[][];
  more: boolean;
  warnings: string[];
}

const FIELDS = ["kind", "name", "labels", "cluster", "namespace"];
const USUAL_KINDS = ["pods", "deployments", "services", "configmaps", "nodes", "sandboxes", "sandboxsets", "workloads", "any"];

export function Search({ clusters }: { clusters: string[] }) {
  const [query, [path, navigate]] = [new URLSearchParams(useSearch()), useLocation()];
  const asked = Object.fromEntries(FIELDS.map((name) => [name, query.get(name) ?? (name === "kind" ? "pods" : "")]));
  const source = withQuery("/api/search", asked);
  const [draft, setDraft] = useState(asked);
  const [round, setRound] = useState(0);
  const [result, setResult] = useState<Feed<Found> & { at?: number }>({ isStale: false });
  const field = (name: string) => ({ flex: "1 1 140px", value: draft[name], spellCheck: false });
  const set = (name: string, value: string) => setDraft({ ...draft, [name]: value });

  useEffect(() => {
    let isCurrent = true;
    setDraft(asked);
    setResult({ isStale: false });
    call<Found>("GET", source).then(
      (data) => isCurrent && setResult({ data, isStale: false, at: Date.now() }),
      (error: ApiError) => isCurrent && setResult({ error, isStale: false }),
    );
    return () => void (isCurrent = false);
  }, [source, round]);

  function submit(event: { preventDefault(): void }) {
    event.preventDefault();
    navigate(withQuery(path, draft));
    setRound(round + 1);
  }

  return (
    <Stack>
      <Group component="form" role="search" onSubmit={submit} align="flex-end" gap="xs">
        <Autocomplete label="Kind" data={USUAL_KINDS} filter={({ options }) => options} {...field("kind")} onChange={(value) => set("kind", value)} />
        <TextInput label="Name contains" {...field("name")} onChange={(event) => set("name", event.currentTarget.value)} />
        <TextInput label="Labels" placeholder="app=web" {...field("labels")} onChange={(event) => set("labels", event.currentTarget.value)} />
        <Autocomplete label="Cluster" placeholder="All" data={clusters} {...field("cluster")} onChange={(value) => set("cluster", value)} />
        <TextInput label="Namespace" placeholder="All" {...field("namespace")} onChange={(event) => set("namespace", event.currentTarget.value)} />
        <Button type="submit">Search</Button>
      </Group>
      <Loaded feed={result}>{(found) => <Results {...found} at={result.at!} />}</Loaded>
    </Stack>
  );
}

function Results({ columns, rows, more, warnings, at }: Found & { at: number }) {
  return (
    <>
      {warnings.map((warning) => <Alert key={warning} color="yellow" py="xs">{sentence(warning)}</Alert>)}
      <Paper withBorder>
        {rows.length ? (
          <DataTable
            label="Results"
            rows={rows}
            keyOf={(_, index) => index}
            columns={columns.map((title, index) => ({ title, cell: (row: unknown[]) => String(row[index] ?? "") }))}
          />
        ) : (
          <Empty title="Nothing found">Try another kind, or fewer filters. Search knows only the kinds that are synced.</Empty>
        )}
      </Paper>
      <Text size="xs" c="dimmed" role="status">
        {more ? "The first " : ""}{plural(rows.length, "object")}, as of {formatClock(at)}.{more && " Add a filter to see the others."}
      </Text>
    </>
  );
}
