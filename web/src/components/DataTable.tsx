import { Button, Center, Table } from "@mantine/core";
import { type ReactNode, useState } from "react";
import { formatCount } from "./format";

export interface Column<T> {
  title: string;
  cell: (row: T) => ReactNode;
  isNumber?: boolean;
  /** Its text may take several lines. */
  wraps?: boolean;
}

interface Props<T> {
  label: string;
  rows: T[];
  keyOf: (row: T, index: number) => string | number;
  columns: (Column<T> | false)[];
}

const ROWS_AT_A_TIME = 200;

/** For up to some hundreds of rows. In a narrow window each row becomes a list of its fields. */
export function DataTable<T>({ label, rows, keyOf, columns }: Props<T>) {
  const [limit, setLimit] = useState(ROWS_AT_A_TIME);
  const shown = columns.filter((column) => column !== false);
  return (
    <div className="data-table">
      <Table aria-label={label}>
        <Table.Thead>
          <Table.Tr>
            {shown.map(({ title, isNumber }) => (
              <Table.Th key={title} scope="col" ta={isNumber ? "right" : undefined}>
                {title}
              </Table.Th>
            ))}
          </Table.Tr>
        </Table.Thead>
        <Table.Tbody>
          {rows.slice(0, limit).map((row, index) => (
            <Table.Tr key={keyOf(row, index)}>
              {shown.map(({ title, cell, isNumber, wraps }) => (
                <Table.Td key={title} data-title={title} data-number={isNumber} data-wraps={wraps}>
                  <div>{cell(row)}</div>
                </Table.Td>
              ))}
            </Table.Tr>
          ))}
        </Table.Tbody>
      </Table>
      {rows.length > limit && (
        <Center p="xs">
          <Button variant="subtle" size="xs" onClick={() => setLimit(limit + ROWS_AT_A_TIME)}>
            Show more of the {formatCount(rows.length)}
          </Button>
        </Center>
      )}
    </div>
  );
}
