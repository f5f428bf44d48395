// The rows of the table of sandboxes: following their changes, filtering and sorting.

import { useFeed, withQuery } from "../../api";

export interface Row {
  id: string;
  owner: string;
  claim: string;
  batch?: string;
  state: string;
  reason?: string;
  message?: string;
  pool: string;
  template?: string;
  cluster: string;
  namespace: string;
  claimedAt?: string;
  expiresAt?: string;
  pausesAt?: string;
  labels: Record<string, string>;
}

interface Changes {
  changed: Row[];
  gone: string[];
  isComplete: boolean;
}

export interface Rows {
  byId: Map<string, Row>;
  isComplete: boolean;
}

// The map is changed in place, since a copy for each change would grow with the table.
function applied(rows: Rows | undefined, changes: Changes): Rows {
  const byId = rows?.byId ?? new Map<string, Row>();
  for (const row of changes.changed) byId.set(row.id, row);
  for (const id of changes.gone) byId.delete(id);
  return { byId, isComplete: changes.isComplete };
}

export function useRows(query: { selector?: string; batch?: string; forkedFrom?: string; owner?: string }) {
  return useFeed<Rows, Changes>(withQuery("/api/sandboxes", query), applied);
}

export const originOf = (row: Pick<Row, "pool" | "template">) => row.template ?? row.pool;

export const labelsOf = (row: Pick<Row, "labels">) =>
  Object.entries(row.labels).map(([key, value]) => `${key}=${value}`);

export function hasWords(row: Row, words: string[]): boolean {
  if (!words.length) return true;
  const fields = [row.id, row.claim, row.batch, row.owner, originOf(row), row.cluster, ...labelsOf(row)];
  const text = fields.join(" ").toLowerCase();
  return words.every((word) => text.includes(word));
}

const SORT_KEYS: Record<string, (row: Row) => string> = {
  claim: (row) => row.claim,
  state: (row) => row.state,
  owner: (row) => row.owner,
  pool: originOf,
  cluster: (row) => row.cluster,
  claimed: (row) => row.claimedAt ?? "",
  expires: (row) => row.expiresAt ?? "",
};

export const DEFAULT_ORDER = "-claimed";

/** `order` is a column, with a minus before it for the reverse. Rows that tie go by their names. */
export function sorted(rows: Row[], order: string): Row[] {
  const column = order.replace(/^-/, "");
  const keyOf = Object.hasOwn(SORT_KEYS, column) ? SORT_KEYS[column]! : SORT_KEYS.claimed!;
  const sign = order.startsWith("-") ? -1 : 1;
  return rows.sort((a, b) => {
    const [first, second] = [keyOf(a), keyOf(b)];
    if (first !== second) return first < second ? -sign : sign;
    return sign * (a.claim.length - b.claim.length || (a.claim + a.id < b.claim + b.id ? -1 : 1));
  });
}
