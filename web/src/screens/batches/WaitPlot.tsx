// A point for each claim: when it was sent, and how long it waited.

import { Box, Group, Text, useComputedColorScheme, useMantineTheme } from "@mantine/core";
import { useElementSize } from "@mantine/hooks";
import { useEffect, useMemo, useRef } from "react";
import uPlot from "uplot";
import { formatCount, formatDuration } from "../../components";
import type { Claim } from "./Report";

const HEIGHT = 210;
const SHORTEST_SECONDS = 0.001;
const KINDS = [
  { label: "Warm", color: "teal", holds: (claim: Claim) => claim.warm === true },
  { label: "Cold", color: "indigo", holds: (claim: Claim) => claim.warm === false },
  { label: "Waiting", color: "yellow", holds: (claim: Claim) => claim.state === "waiting" },
  { label: "Failed", color: "red", holds: (claim: Claim) => claim.state === "failed" },
  { label: "Other", color: "gray", holds: () => true },
];

/** The times since the first claim, and for each kind the waits of its claims. */
function plotted(claims: Claim[]): [number[], ...(number | null)[][]] {
  const points = claims
    .filter((claim) => claim.submittedAt && claim.waitSeconds !== undefined)
    .map((claim) => ({
      at: Date.parse(claim.submittedAt!) / 1000,
      wait: Math.max(claim.waitSeconds!, SHORTEST_SECONDS),
      kind: KINDS.findIndex((kind) => kind.holds(claim)),
    }))
    .sort((a, b) => a.at - b.at);
  const waits = KINDS.map((_, kind) => points.map((point) => (point.kind === kind ? point.wait : null)));
  return [points.map((point) => point.at - points[0].at), ...waits];
}

export function WaitPlot({ claims }: { claims: Claim[] }) {
  const { ref, width } = useElementSize<HTMLDivElement>();
  const [theme, isDark] = [useMantineTheme(), useComputedColorScheme() === "dark"];
  const data = useMemo(() => plotted(claims), [claims]);
  const plot = useRef<uPlot>(null);
  const colors = KINDS.map(({ color }) => theme.colors[color][isDark ? 5 : 6]);
  const size = data[0].length > 500 ? 4 : 7;

  useEffect(() => {
    const axis: uPlot.Axis = {
      stroke: isDark ? "#969eac" : "#626b79",
      font: `11px ${theme.fontFamily}`,
      ticks: { show: false },
      grid: { stroke: isDark ? "#282d37" : "#eceef2", width: 1 },
      values: (_, ticks) => ticks.map((tick) => (tick < 0 ? "" : formatDuration(tick))),
    };
    const powers = (least: number, most: number) => [Math.floor(Math.log10(least * 0.9)), Math.ceil(Math.log10(most * 1.1))];
    const options: uPlot.Options = {
      width: ref.current!.clientWidth,
      height: HEIGHT,
      padding: [10, 20, 0, 0],
      legend: { show: false },
      cursor: { show: false },
      scales: {
        x: { time: false, range: (_, __, last) => [-0.02 * (last || 1), 1.02 * (last || 1)] },
        y: { distr: 3, range: (_, least, most) => powers(least ?? 0.1, most ?? 0.1).map((power) => 10 ** power) as uPlot.Range.MinMax },
      },
      axes: [
        { ...axis, size: 26, space: 80, grid: { show: false } },
        { ...axis, size: 56, filter: (_, ticks) => ticks, splits: (_, __, least, most) => decades(least, most) },
      ],
      series: [{}, ...colors.map((color) => ({ paths: () => null, points: { show: true, size, width: 0, fill: `${color}c0` } }))],
    };
    const chart = (plot.current = new uPlot(options, data, ref.current!));
    return () => chart.destroy();
  }, [isDark, size]);
  useEffect(() => plot.current?.setData(data), [data]);
  useEffect(() => void (width && plot.current?.setSize({ width, height: HEIGHT })), [width]);

  return (
    <Box role="figure" aria-label="Waits">
      <div ref={ref} style={{ height: HEIGHT, overflow: "hidden", contain: "inline-size" }} />
      <Group gap="md" mt={4} style={{ rowGap: 2 }}>
        {KINDS.map(({ label }, kind) => {
          const count = data[kind + 1].filter((wait) => wait !== null).length;
          return (
            count > 0 && (
              <Text key={label} size="xs" c="dimmed">
                <span className="dot" style={{ color: colors[kind] }} /> {label} <b>{formatCount(count)}</b>
              </Text>
            )
          );
        })}
      </Group>
    </Box>
  );
}

function decades(least: number, most: number): number[] {
  const [first, last] = [least, most].map((value) => Math.round(Math.log10(value)));
  return Array.from({ length: last - first + 1 }, (_, step) => 10 ** (first + step));
}
