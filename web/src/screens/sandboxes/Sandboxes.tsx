// The table of sandboxes. Its filters and its order are in the URL.

import { Anchor, Badge, Button, Chip, CloseButton, Group, Select, Text, TextInput } from "@mantine/core";
import { useDebouncedValue } from "@mantine/hooks";
import { Plus, Search, Tag } from "lucide-react";
import { useMemo, useState } from "react";
import { Link } from "wouter";
import { useViewer } from "../../api";
import { Ago, Empty, formatCount, Loaded, Page, StatusBadge, useParam } from "../../components";
import { type Column, VirtualTable } from "../../components/VirtualTable";
import { ActionButtons, ActionOutcome, sandboxes, useActions } from "./actions";
import { ClaimDialog } from "./ClaimDialog";
import { DEFAULT_ORDER, hasWords, labelsOf, originOf, type Row, sorted, useRows } from "./rows";

const STATES = ["running", "paused", "starting", "unreachable", "ended"];
const SHOWN_LABELS = 4;
const TYPING_MILLISECONDS = 400;

// Plain elements, since a scroll makes a screenful of these for each frame.
export const COLUMNS = {
  claim: {
    key: "claim",
    title: "Sandbox",
    width: "minmax(90px, 1.3fr)",
    isSortable: true,
    cell: (row) => (
      <>
        <Link href={`/sandboxes/${row.id}`} className="rows-link" title={row.claim}>
          {row.claim || row.id}
        </Link>
        <small className="rows-note">{row.id}</small>
      </>
    ),
  },
  state: {
    key: "state",
    title: "State",
    width: "118px",
    isSortable: true,
    cell: (row) => (
      <span title={row.message ?? row.reason}>
        <StatusBadge status={row.state} />
      </span>
    ),
  },
  owner: { key: "owner", title: "Owner", width: "0.8fr", from: 480, isSortable: true, cell: (row) => row.owner },
  pool: { key: "pool", title: "Pool", width: "0.7fr", from: 560, isSortable: true, cell: originOf },
  cluster: { key: "cluster", title: "Cluster", width: "0.6fr", from: 960, isSortable: true, cell: (row) => row.cluster },
  labels: {
    key: "labels",
    title: "Labels",
    width: "1.5fr",
    from: 800,
    cell: (row) =>
      labelsOf(row).slice(0, SHOWN_LABELS).map((label) => (
        <span key={label} className="rows-label">
          {label}
        </span>
      )),
  },
  claimed: { key: "claimed", title: "Claimed", width: "96px", from: 420, isSortable: true, cell: (row) => <Ago time={row.claimedAt} /> },
  expires: { key: "expires", title: "Expires", width: "96px", from: 660, isSortable: true, cell: (row) => <Ago time={row.expiresAt} /> },
} satisfies Record<string, Column<Row>>;

function useFilters() {
  const [[text, setText], [selector, setSelector], [batch, setBatch]] = [useParam("q"), useParam("labels"), useParam("batch")];
  const [[state, setState], [pool, setPool]] = [useParam("state"), useParam("pool")];
  const [[cluster, setCluster], [owner, setOwner]] = [useParam("cluster"), useParam("owner")];
  const filters = { text, selector, batch, state, pool, cluster, owner };
  return { ...filters, isSet: Object.values(filters).some(Boolean), setText, setSelector, setBatch, setState, setPool, setCluster, setOwner };
}

export function Sandboxes() {
  const { isAdmin } = useViewer();
  const filters = useFilters();
  const { text, state, pool, cluster, owner, batch } = filters;
  const [selector] = useDebouncedValue(filters.selector, TYPING_MILLISECONDS);
  const [order, setOrder] = useParam("order", DEFAULT_ORDER);
  const [selected, setSelected] = useState<ReadonlySet<string>>(new Set());
  const [isClaiming, setClaiming] = useState(false);
  const [feed, actions] = [useRows({ selector, batch, owner }), useActions()];

  const all = useMemo(() => sorted([...(feed.data?.byId.values() ?? [])], order), [feed.data, order]);
  const inAnyState = useMemo(() => {
    const words = text.toLowerCase().split(/\s+/).filter(Boolean);
    const isIn = (row: Row) => [originOf(row), row.pool, ""].includes(pool) && [row.cluster, ""].includes(cluster);
    return all.filter((row) => isIn(row) && hasWords(row, words));
  }, [all, text, pool, cluster]);
  const rows = useMemo(() => inAnyState.filter((row) => !state || row.state === state), [inAnyState, state]);
  // No action reaches a row that a filter hides.
  const targets = useMemo(() => rows.filter((row) => selected.has(row.id)), [rows, selected]);

  function toggle({ id }: Row) {
    const next = new Set(selected);
    if (!next.delete(id)) next.add(id);
    setSelected(next);
  }

  const selection: Column<Row> = {
    key: "selection",
    width: "24px",
    title: (
      <input
        type="checkbox"
        aria-label="Select all"
        ref={(box) => void (box && (box.indeterminate = 0 < targets.length && targets.length < rows.length))}
        checked={targets.length === rows.length}
        onChange={() => setSelected(new Set(targets.length ? [] : rows.map((row) => row.id)))}
      />
    ),
    cell: (row) => (
      <input type="checkbox" aria-label={`Select ${row.claim}`} checked={selected.has(row.id)} onChange={() => toggle(row)} />
    ),
  };
  const columns = [selection, ...Object.values(COLUMNS).filter((column) => isAdmin || column.key !== "owner")];
  const claimButton = !isAdmin && (
    <Button leftSection={<Plus size={16} />} onClick={() => setClaiming(true)}>
      Claim
    </Button>
  );
  const counted = rows.length < all.length ? `${formatCount(rows.length)} of ${sandboxes(all.length)}` : sandboxes(all.length);
  return (
    <Page title="Sandboxes" description={feed.data ? counted + (feed.data.isComplete ? "" : " so far") : "\u00a0"} actions={claimButton}>
      {isClaiming && <ClaimDialog onClose={() => setClaiming(false)} />}
      <Filters filters={filters} rows={all} />
      <Group justify="space-between" gap="xs" mih={36}>
        <Group gap={6} role="group" aria-label="States">
          {["", ...STATES].map((each) => {
            const count = each ? inAnyState.filter((row) => row.state === each).length : inAnyState.length;
            return (
              (count > 0 || each === state || !each) && (
                <Chip key={each} type="radio" name="state" size="sm" variant="light" checked={each === state} onChange={() => filters.setState(each)}>
                  {each || "all"} <b>&nbsp;{formatCount(count)}</b>
                </Chip>
              )
            );
          })}
        </Group>
        {targets.length > 0 && (
          <Group gap="xs" role="group" aria-label="Selection">
            <Text size="sm" c="dimmed">
              {formatCount(targets.length)} selected
            </Text>
            <ActionButtons actions={actions} targets={targets} />
          </Group>
        )}
      </Group>
      <ActionOutcome actions={actions} />
      <Loaded feed={feed}>
        {() =>
          rows.length ? (
            <VirtualTable
              label="Sandboxes"
              {...{ rows, columns, order }}
              keyOf={(row) => row.id}
              onOrder={setOrder}
              isSelected={(row) => selected.has(row.id)}
              onToggle={toggle}
              maxHeight="max(320px, calc(100dvh - 226px))"
            />
          ) : filters.isSet ? (
            <Empty title="No sandbox matches">
              <Anchor component={Link} href="/sandboxes">
                Clear the filters
              </Anchor>
            </Empty>
          ) : (
            <Empty title={isAdmin ? "Nobody has a sandbox" : "You have no sandboxes"} command="sandfleet claim POOL">
              {isAdmin ? "Each shows here as soon as an owner claims it." : "Claim one with the button above, or from your code."}
            </Empty>
          )
        }
      </Loaded>
    </Page>
  );
}

function Filters({ filters, rows }: { filters: ReturnType<typeof useFilters>; rows: Row[] }) {
  const choice = (label: string, valueOf: (row: Row) => string, value: string, onChange: (value: string | null) => void) => {
    const data = [...new Set([value, ...rows.map(valueOf)])].filter(Boolean).sort();
    return (
      (data.length > 1 || value) && (
        <Select
          {...{ data, onChange }}
          aria-label={label}
          placeholder={label}
          value={value || null}
          clearButtonProps={{ "aria-label": `Any ${label.toLowerCase()}` }}
          flex="0 1 150px"
          limit={100}
          searchable
          clearable
        />
      )
    );
  };
  return (
    <Group gap="xs" role="search">
      <TextInput
        aria-label="Search"
        placeholder="Search by name, id or label"
        leftSection={<Search size={15} />}
        flex="2 1 200px"
        value={filters.text}
        onChange={(event) => filters.setText(event.target.value)}
      />
      <TextInput
        aria-label="Label selector"
        placeholder="run=42,split!=test"
        leftSection={<Tag size={15} />}
        flex="1 1 160px"
        value={filters.selector}
        onChange={(event) => filters.setSelector(event.target.value)}
      />
      {choice("Pool", originOf, filters.pool, filters.setPool)}
      {choice("Cluster", (row) => row.cluster, filters.cluster, filters.setCluster)}
      {choice("Owner", (row) => row.owner, filters.owner, filters.setOwner)}
      {filters.batch && (
        <Badge size="lg" h={36} radius="md" pr={4} rightSection={<CloseButton size="sm" aria-label="Any batch" onClick={() => filters.setBatch("")} />}>
          Batch {filters.batch}
        </Badge>
      )}
    </Group>
  );
}
