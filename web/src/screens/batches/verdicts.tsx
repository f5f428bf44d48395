// A report's verdicts, as words and colours.

import { Progress } from "@mantine/core";
import { formatCount } from "../../components";

export interface Summary {
  claims: number;
  verdicts: Record<string, number>;
  reasons: Record<string, Record<string, number>>;
  warmShare?: number | null;
  waitSeconds?: { p50: number; p90: number; p99: number; max: number } | null;
  runAgainCount: number;
}

export const VERDICTS = [
  { name: "user", color: "teal", meaning: "The user's doing" },
  { name: "platform", color: "red", meaning: "The platform's doing" },
  { name: "unknown", color: "yellow", meaning: "Not known" },
  { name: "pending", color: "blue", meaning: "Still going on" },
];

export const warmShareOf = ({ warmShare }: Summary) =>
  warmShare == null ? "–" : `${Math.floor(100 * warmShare + 1e-9)}%`;

export function VerdictBar({ summary, size }: { summary: Summary; size: number }) {
  const present = VERDICTS.filter(({ name }) => summary.verdicts[name]);
  const label = present.map(({ name }) => `${formatCount(summary.verdicts[name])} ${name}`).join(", ");
  return (
    <Progress.Root role="img" aria-label={label} title={label} size={size}>
      {present.map(({ name, color }) => (
        <Progress.Section key={name} withAria={false} color={`${color}.6`} miw={3} value={(100 * summary.verdicts[name]) / summary.claims} />
      ))}
    </Progress.Root>
  );
}
