import { Box, Group, Text, useComputedColorScheme, useMantineTheme } from "@mantine/core";
import { useElementSize } from "@mantine/hooks";
import { useEffect, useRef, useState } from "react";
import uPlot from "uplot";
import { formatClock, formatCount } from "./format";

export interface Series {
  label: string;
  /** One of Mantine's, such as "teal". */
  color: string;
  values: (number | null)[];
  /** By default a line. An area is filled below, a limit is dashed, and bars stand on those listed after them. */
  shape?: "line" | "area" | "bars" | "limit";
  isStepped?: boolean;
}

interface Props {
  /** Names the chart to a screen reader. */
  label: string;
  /** In seconds since the epoch, ascending. */
  times: number[];
  series: Series[];
  format?: (value: number) => string;
  height?: number;
  /** The axis then has no ticks between whole numbers. */
  isCount?: boolean;
  /** Its ticks are then at powers of two. */
  isBytes?: boolean;
}

const WHOLE_STEPS = [0, 1, 2, 3, 4, 5, 6].flatMap((power) => [1, 2, 5].map((step) => step * 10 ** power));

/** The legend gives each series' value under the pointer, or else its latest, or the sum of its bars. */
export function TimeChart({ label, times, series, format = formatCount, height = 180, isCount, isBytes }: Props) {
  const { ref, width } = useElementSize<HTMLDivElement>();
  const [pointedAt, setPointedAt] = useState<number | null>(null);
  const [theme, isDark] = [useMantineTheme(), useComputedColorScheme() === "dark"];
  const plot = useRef<uPlot>(null);
  const colorOf = (each: Series) => theme.colors[each.color]?.[isDark ? 5 : each.shape === "bars" ? 4 : 6] ?? each.color;
  const data = [times, ...series.map(stacked)] as uPlot.AlignedData;
  const hasBars = series.some((each) => each.shape === "bars");
  const looks = JSON.stringify(series.map(({ values: _, ...look }) => look));

  useEffect(() => {
    const axis = { stroke: isDark ? "#969eac" : "#626b79", font: `11px ${theme.fontFamily}`, ticks: { show: false } };
    const options: uPlot.Options = {
      width: ref.current!.clientWidth,
      height,
      padding: [10, 26, 0, 0],
      legend: { show: false },
      cursor: { y: false, drag: { x: false, y: false }, points: { show: false } },
      scales: { x: { range: (chart, first, last) => withRoomForBars(chart, first, last, hasBars) }, y: { range: (_, __, most) => [0, Math.max((most ?? 0) * 1.12, isCount || !most ? 1.12 : 0)] } },
      axes: [
        { ...axis, size: 26, space: 80, grid: { show: false }, values: (_, ticks, __, ___, step) => clockTimes(ticks, step) },
        {
          ...axis,
          size: (_, labels) => 14 + 6.5 * Math.max(2, ...(labels ?? []).map((each) => each.length)),
          grid: { stroke: isDark ? "#282d37" : "#eceef2", width: 1 },
          values: (_, ticks) => ticks.map((tick) => format(tick)),
          ...(isCount && { incrs: WHOLE_STEPS }),
          ...(isBytes && { incrs: Array.from({ length: 50 }, (_, power) => 2 ** power) }),
        },
      ],
      series: [{}, ...series.map((each) => drawn(each, colorOf(each)))],
      hooks: { setCursor: [(chart) => setPointedAt(chart.cursor.idx ?? null)] },
    };
    const chart = (plot.current = new uPlot(options, data, ref.current!));
    return () => chart.destroy();
  }, [looks, isDark, height]);
  useEffect(() => plot.current?.setData(data), [times, series]);
  useEffect(() => void (width && plot.current?.setSize({ width, height })), [width]);

  return (
    <Box role="figure" aria-label={label}>
      <div ref={ref} style={{ height, overflow: "hidden", contain: "inline-size" }} />
      <Group gap="md" mt={4} style={{ rowGap: 2 }}>
        {series.map((each) => {
          const value = pointedAt === null ? summary(each) : each.values[pointedAt];
          return (
            <Text key={each.label} size="xs" c="dimmed">
              <span className="dot" style={{ color: colorOf(each) }} /> {each.label}{" "}
              <Text span inherit fw={600} c="var(--mantine-color-text)">
                {value == null ? "–" : format(value)}
              </Text>
            </Text>
          );
        })}
        {pointedAt !== null && pointedAt < times.length && (
          <Text size="xs" c="dimmed" ml="auto">
            {formatClock(times[pointedAt] * 1000)}
          </Text>
        )}
      </Group>
    </Box>
  );
}

function withRoomForBars(chart: uPlot, first: number, last: number, hasBars: boolean): [number, number] {
  const steps = chart.data[0].length - 1;
  const room = steps < 1 ? 30 : hasBars ? (last - first) / steps / 2 : 0;
  return [first - room, last + room];
}

function stacked({ shape, values }: Series, index: number, all: Series[]) {
  const below = shape === "bars" ? all.slice(index + 1).filter((each) => each.shape === "bars") : [];
  return values.map((value, at) => (value === null ? null : below.reduce((sum, each) => sum + (each.values[at] ?? 0), value)));
}

function summary({ shape, values }: Series) {
  const known = values.filter((value) => value !== null);
  return shape === "bars" ? known.reduce((sum, value) => sum + value, 0) : known.at(-1);
}

function clockTimes(ticks: number[], stepSeconds: number): string[] {
  return ticks.map((tick) => formatClock(tick * 1000).slice(0, stepSeconds < 60 ? 8 : 5));
}

function drawn({ shape, isStepped, values }: Series, color: string): uPlot.Series {
  if (shape === "bars") {
    return { fill: color, width: 0, paths: uPlot.paths.bars!({ size: [0.7, 14] }), points: { show: false } };
  }
  return {
    stroke: color,
    width: shape === "limit" ? 1.25 : 2,
    dash: shape === "limit" ? [5, 4] : undefined,
    fill: shape === "area" ? `${color}18` : undefined,
    paths: isStepped ? uPlot.paths.stepped!({ align: 1 }) : undefined,
    // A lone sample has no line.
    points: { show: (chart) => chart.data[0].length === 1 && values.length > 0 },
  };
}
