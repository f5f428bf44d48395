// A sandbox as its page knows it.

import type { Row } from "../sandboxes/rows";

export interface Rules {
  allowInternetAccess?: boolean;
  allowOut?: string[];
  denyOut?: string[];
  dnsServers?: string[];
  rules?: Record<string, { transform: { headers: Record<string, string> } }[]>;
}

export interface Sandbox extends Row {
  name: string;
  image?: string;
  ip?: string;
  endedAt?: string;
  pauseMode?: string;
  pausedAt?: string;
  savedAt?: string;
  restartedAt?: string;
  lost?: { what: string; reason: string; at: string };
  autoResume?: boolean;
  pauseWhenIdleSeconds?: number;
  previews?: string;
  network?: Rules;
  features?: string[];
  size?: { cpus: number; memoryBytes: number; diskBytes: number };
  snapshot?: string;
  forkedFrom?: string;
  annotations: Record<string, string>;
}

export interface TabProps {
  sandbox: Sandbox;
}

export interface Command {
  id?: string;
  pid: number;
  command: string;
  user?: string;
  /** The console has started it for a terminal. */
  isShell: boolean;
  startedAt?: string;
  endedAt?: string;
  exitCode?: number;
  timedOut: boolean;
  outputBytes: number;
}

export const apiOf = (sandbox: Pick<Sandbox, "id">) => `/api/sandboxes/${encodeURIComponent(sandbox.id)}`;

export const has = (sandbox: Sandbox, feature: string) => sandbox.features?.includes(feature) ?? false;

export const ENDINGS = new Map([
  ["released", "It was released"],
  ["expired", "Its lifetime ran out"],
  ["exited", "Its containers exited"],
  ["out_of_memory", "It ran out of memory"],
  ["evicted", "Its Pod was evicted"],
  ["node_lost", "Its node was lost"],
  ["pod_lost", "Its Pod was deleted"],
  ["deleted", "Its Sandbox object was deleted"],
  ["cluster_removed", "Its cluster left the fleet"],
  ["failed", "Its Pod failed"],
  ["abandoned", "It was never handed out"],
]);
