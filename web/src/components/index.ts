export { attempt, confirm, useParam } from "./actions";
export * from "./format";
export { Page, Section, Stat } from "./layout";
export { Ago, Command, Empty, Loaded, StatusBadge } from "./states";
export { type Series, TimeChart } from "./TimeChart";
export { DataTable } from "./DataTable";
