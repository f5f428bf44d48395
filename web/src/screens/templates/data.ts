import { formatDuration } from "../../components";

export interface BuildInfo {
  id: string;
  template: string;
  namespace: string;
  state: string;
  tags: string[];
  cpuCount: number;
  memoryMB: number;
  step?: string;
  message?: string;
  image?: string;
  pool?: string;
  createdAt: string;
  finishedAt?: string;
}

/** `kind` is "templates" or "builds". The same path after /api is the page's feed. */
export function pathOf(kind: string, namespace: string, owner: string, name: string): string {
  return ["", kind, namespace, owner, name].map(encodeURIComponent).join("/");
}

export function isUnfinished({ state }: BuildInfo): boolean {
  return state === "waiting" || state === "building";
}

export function sizeOf({ cpuCount, memoryMB }: BuildInfo): string {
  return `${cpuCount} CPU, ${memoryMB} MB`;
}

export function durationOf({ createdAt, finishedAt }: BuildInfo): string | undefined {
  return finishedAt && formatDuration(Math.max(Date.parse(finishedAt) - Date.parse(createdAt), 1000) / 1000);
}
