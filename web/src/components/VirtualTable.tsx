// A table that keeps only its visible rows in the page.

import { UnstyledButton } from "@mantine/core";
import { useElementSize } from "@mantine/hooks";
import { useVirtualizer } from "@tanstack/react-virtual";
import { ChevronDown, ChevronUp } from "lucide-react";
import { type KeyboardEvent, type ReactNode, useEffect, useRef } from "react";
import "./VirtualTable.css";

const ROW_HEIGHT = 44;
const STEPS: Record<string, number> = {
  ArrowDown: 1,
  ArrowUp: -1,
  PageDown: 10,
  PageUp: -10,
  End: Infinity,
  Home: -Infinity,
};

export interface Column<T> {
  key: string;
  title: ReactNode;
  /** A track of the grid, such as `120px` or `minmax(80px, 1fr)`. */
  width: string;
  cell: (row: T) => ReactNode;
  isSortable?: boolean;
  /** It is left out where the table is narrower than this many pixels. */
  from?: number;
}

interface Props<T> {
  label: string;
  rows: T[];
  columns: Column<T>[];
  keyOf: (row: T) => string;
  maxHeight: string;
  order?: string;
  onOrder?: (order: string) => void;
  isSelected?: (row: T) => boolean;
  /** Called for the space bar on a row. */
  onToggle?: (row: T) => void;
}

export function VirtualTable<T>(props: Props<T>) {
  const { label, rows, keyOf, maxHeight, order, onOrder, isSelected, onToggle } = props;
  const scroller = useRef<HTMLDivElement>(null);
  const virtual = useVirtualizer({
    count: rows.length,
    getScrollElement: () => scroller.current,
    estimateSize: () => ROW_HEIGHT,
    overscan: 4,
    scrollPaddingEnd: ROW_HEIGHT,
  });
  const { ref: frame, width } = useElementSize();
  const columns = props.columns.filter((column) => (column.from ?? 0) <= (width || window.innerWidth));
  const gridTemplateColumns = columns.map((column) => column.width).join(" ");
  useEffect(() => void scroller.current?.scrollTo({ top: 0 }), [order]);

  function onKeyDown(event: KeyboardEvent, index: number) {
    const step = STEPS[event.key];
    if (event.key === " " && onToggle && event.target instanceof HTMLAnchorElement) {
      event.preventDefault();
      onToggle(rows[index]!);
    } else if (step) {
      event.preventDefault();
      const next = Math.min(Math.max(index + step, 0), rows.length - 1);
      virtual.scrollToIndex(next);
      focusRow(scroller.current!, next);
    }
  }

  return (
    <div ref={frame} className="rows">
      <div ref={scroller} role="table" aria-label={label} aria-rowcount={rows.length + 1} style={{ maxHeight }}>
        <div role="row" className="rows-head" style={{ gridTemplateColumns }}>
          {columns.map((column) => (
            <Heading key={column.key} column={column} order={order} onOrder={onOrder} />
          ))}
        </div>
        <div role="rowgroup" style={{ height: virtual.getTotalSize(), position: "relative" }}>
          {virtual.getVirtualItems().map(({ index, start }) => {
            const row = rows[index]!;
            return (
              <div
                key={keyOf(row)}
                role="row"
                className="rows-row"
                aria-rowindex={index + 2}
                data-selected={isSelected?.(row) || undefined}
                style={{ gridTemplateColumns, height: ROW_HEIGHT, transform: `translateY(${start}px)` }}
                onKeyDown={(event) => onKeyDown(event, index)}
              >
                {columns.map((column) => (
                  <div key={column.key} role="cell">
                    {column.cell(row)}
                  </div>
                ))}
              </div>
            );
          })}
        </div>
      </div>
    </div>
  );
}

/** The row may not be in the page until a few frames after the scroll. */
function focusRow(table: HTMLElement, index: number, framesLeft = 30) {
  const row = table.querySelector(`[aria-rowindex="${index + 2}"]`);
  if (row) row.querySelector<HTMLElement>("a, button")?.focus({ preventScroll: true });
  else if (framesLeft) requestAnimationFrame(() => focusRow(table, index, framesLeft - 1));
}

function Heading<T>({ column, order, onOrder }: { column: Column<T> } & Pick<Props<T>, "order" | "onOrder">) {
  const sort = order === column.key ? "ascending" : order === `-${column.key}` ? "descending" : undefined;
  return (
    <div role="columnheader" aria-sort={sort}>
      {column.isSortable && onOrder ? (
        <UnstyledButton onClick={() => onOrder(sort === "ascending" ? `-${column.key}` : column.key)}>
          {column.title}
          {sort === "ascending" && <ChevronUp size={13} />}
          {sort === "descending" && <ChevronDown size={13} />}
        </UnstyledButton>
      ) : (
        column.title
      )}
    </div>
  );
}
