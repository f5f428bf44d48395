import { useFeed, withQuery } from "../../api";
import { useParam } from "../../components";

/** A pool's stock in one cluster. */
export interface PoolInfo {
  cluster: string;
  namespace: string;
  name: string;
  owner?: string;
  desired: number;
  available: number;
  updated: number;
  revision?: string;
  lastGoodRevision?: string;
  starting: number;
  claimed: number;
  problem?: string;
}

export interface WaitingClaims {
  owner: string;
  namespace: string;
  pool: string;
  step: string;
  count: number;
  claims: string[];
  since: string;
  message: string;
  cause?: string;
}

export interface History extends Record<"leastAvailable" | "desired" | "warm" | "cold" | "waiting", (number | null)[]> {
  start: string;
  stepSeconds: number;
}

export interface Autoscaler {
  name: string;
  minReplicas: number;
  maxReplicas: number;
  policies: string[];
  problem?: string;
  readySeconds?: number;
  resizes: { at: string; before: number; after: number; reason: string; message: string }[];
}

export interface Activity {
  namespace: string;
  name: string;
  history: History;
  autoscaler?: Autoscaler;
}

/** A pool over all its clusters. */
export interface PoolSummary extends Record<"desired" | "available" | "starting" | "claimed" | "waiting", number> {
  key: string;
  href: string;
  namespace: string;
  name: string;
  owner?: string;
  places: PoolInfo[];
  status: string;
  problems: string[];
  activity?: Activity;
}

export const WINDOWS = { "5m": 300, "15m": 900, "1h": 3600 } as Record<string, number>;

export function useWindow() {
  const [given, setName] = useParam("window", "15m");
  const name = Object.hasOwn(WINDOWS, given) ? given : "15m";
  return { name, setName, seconds: WINDOWS[name], words: name === "1h" ? "hour" : `${WINDOWS[name] / 60} minutes` };
}

export function sum(values: (number | null)[]): number {
  return values.reduce<number>((total, value) => total + (value ?? 0), 0);
}

export function poolHref(namespace: string, name: string): string {
  return `/pools/${encodeURIComponent(namespace)}/${encodeURIComponent(name)}`;
}

export function problemOf({ problem }: PoolInfo): string | undefined {
  return problem?.startsWith("Filling") ? undefined : problem;
}

export function isRollingOut({ available, updated, revision, lastGoodRevision, desired }: PoolInfo): boolean {
  return desired > 0 && !!lastGoodRevision && lastGoodRevision !== revision && (updated < available || updated < desired);
}

export function statusOf(places: PoolInfo[]): string {
  const [available, desired] = [sum(places.map((each) => each.available)), sum(places.map((each) => each.desired))];
  if (places.some((each) => each.problem?.startsWith("RolloutStuck"))) return "stuck";
  if (places.some(problemOf)) return available ? "warning" : "not ready";
  if (places.some(isRollingOut)) return "rolling out";
  return available < desired ? "filling" : desired ? "full" : "idle";
}

function summarise(places: PoolInfo[], waiting: WaitingClaims[], activity?: Activity): PoolSummary {
  const { namespace, name, owner } = places[0];
  const total = (field: "desired" | "available" | "starting" | "claimed") => sum(places.map((each) => each[field]));
  return {
    ...{ key: `${namespace}/${name}`, href: poolHref(namespace, name), namespace, name, owner, places, activity },
    ...{ desired: total("desired"), available: total("available"), starting: total("starting"), claimed: total("claimed") },
    waiting: sum(waiting.filter((each) => each.namespace === namespace && each.pool === name).map((each) => each.count)),
    status: statusOf(places),
    problems: places.filter(problemOf).map((each) => (places.length > 1 ? `In ${each.cluster}: ` : "") + each.problem),
  };
}

/** All pools that the viewer may see, or just one, by namespace and name. */
export function usePools(only?: { namespace: string; name: string }) {
  const { seconds } = useWindow();
  const [namespace, pool] = [only?.namespace, only?.name];
  const stock = useFeed<{ pools: PoolInfo[]; waiting: WaitingClaims[] }>(withQuery("/api/pools", { namespace }));
  const recent = useFeed<{ pools: Activity[]; problem?: string }>(withQuery("/api/pools/activity", { namespace, pool, seconds }));
  const noHistory = recent.data?.problem ?? recent.error?.message;
  if (!stock.data) return { ...stock, data: undefined, noHistory };

  const activities = new Map(recent.data?.pools.map((each) => [`${each.namespace}/${each.name}`, each]));
  const places = new Map<string, PoolInfo[]>();
  for (const each of stock.data.pools.filter(({ name }) => !pool || name === pool)) {
    const key = `${each.namespace}/${each.name}`;
    places.set(key, [...(places.get(key) ?? []), each]);
  }
  const waiting = stock.data.waiting.filter((each) => !pool || each.pool === pool);
  const pools = [...places.keys()].sort().map((key) => summarise(places.get(key)!, waiting, activities.get(key)));
  return { ...stock, data: { pools, waiting, activities: [...activities.values()] }, noHistory };
}

export function claimsOf(activities: (Activity | undefined)[]) {
  const total = (field: "warm" | "cold") => sum(activities.flatMap((each) => each?.history[field] ?? []));
  return { warm: total("warm"), all: total("warm") + total("cold") };
}
