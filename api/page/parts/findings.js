// A list of findings, open or resolved.

import { html } from "../ui.js";
import { jobsLink, separated } from "./basics.js";
import * as column from "./columns.js";
import { List } from "./list.js";

const jobLinks = (_, { jobs }) => separated(jobs.map((job) => jobsLink("job", job)));
const OPEN = [
  column.worker,
  column.text("Kind", "kind"),
  column.moment("Since", "at"),
  column.prose("Detail", "detail"),
  column.text("Jobs", (row) => row.jobs.join(", "), { cell: jobLinks, kind: "some" }),
];
const RESOLVED = OPEN.toSpliced(3, 0, column.moment("Resolved", "resolved_at"));

export function FindingList({ resolved, ...list }) {
  return html`<${List} name=${resolved ? "resolved findings" : "open findings"}
    columns=${resolved ? RESOLVED : OPEN} order=${resolved ? "-Resolved" : "-Since"}
    rowKey=${(row) => [row.worker, row.kind, row.offset]} ...${list} />`;
}
