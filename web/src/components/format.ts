export function formatCount(count: number): string {
  return count.toLocaleString("en");
}

export function plural(count: number, noun: string): string {
  return `${formatCount(count)} ${noun}${count === 1 ? "" : noun.endsWith("x") || noun.endsWith("ch") ? "es" : "s"}`;
}

export function formatDuration(seconds: number): string {
  if (seconds < 1) return `${Math.round(Math.max(seconds, 0) * 1000)} ms`;
  if (seconds < 10) return `${+seconds.toFixed(1)} s`;
  if (seconds < 120) return `${Math.round(seconds)} s`;
  if (seconds < 7200) return `${Math.round(seconds / 60)} min`;
  return seconds < 172800 ? `${Math.round(seconds / 3600)} h` : `${Math.round(seconds / 86400)} days`;
}

export function formatBytes(bytes: number): string {
  const units = ["B", "KiB", "MiB", "GiB", "TiB"];
  const power = Math.min(Math.floor(Math.log2(Math.max(bytes, 1)) / 10), units.length - 1);
  const size = bytes / 1024 ** power;
  return `${+size.toFixed(size < 10 && power ? 1 : 0)} ${units[power]}`;
}

/** Rounded down, so that only all of them is 100%. */
export function formatShare(part: number, whole: number): string {
  return whole ? `${Math.floor((100 * part) / whole)}%` : "–";
}

const TIMES = new Intl.DateTimeFormat(undefined, { dateStyle: "medium", timeStyle: "medium" });

export function formatTime(time: string | number): string {
  return TIMES.format(new Date(time));
}

export function formatClock(time: string | number): string {
  return new Date(time).toLocaleTimeString(undefined, { hourCycle: "h23" });
}

/** The API's messages start in lower case and have no full stop. */
export function sentence(text: string): string {
  return text.replace(/^[a-z](?=[a-z]* )/, (first) => first.toUpperCase()) + (/[.?!]$/.test(text) ? "" : ".");
}
