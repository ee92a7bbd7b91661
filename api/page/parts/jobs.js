// Lists of running jobs, and of runs.

import { html } from "../ui.js";
import * as column from "./columns.js";
import { List } from "./list.js";

const LABELS = ["job", "worker", "account", "user", "partition"].map(column.label);
const RUNNING = [
  ...LABELS,
  column.moment("Started", "started_at"),
  column.allAmounts("Reserved", "reserved"),
  column.allAmounts("Usage", "usage"),
  column.devices,
  column.text("State", (row) => (row.suspended ? "suspended" : "running")),
];
const RUNS = [
  ...LABELS,
  column.moment("Started", "started_at"),
  column.moment("Ended", "ended_at"),
  column.allAmounts("Reserved", "reserved"),
  column.allAmounts("Peak", "peak"),
  column.devices,
  column.text("Source", "source"),
];

const without = (columns, ofWorker) => columns.filter((one) => !ofWorker || one !== column.worker);

export function JobList({ ofWorker, ...list }) {
  return html`<${List} name="running jobs" columns=${without(RUNNING, ofWorker)}
    rowKey=${(row) => [row.worker, row.job]} ...${list} />`;
}

export function RunList({ ofWorker, ...list }) {
  return html`<${List} name="runs" columns=${without(RUNS, ofWorker)} order="-Started"
    none="No runs in this period."
      rowKey=${(row) => [row.worker, row.job, row.started_at, row.source]} ...${list} />`;
}
