// A list of findings, open or resolved.

import { html } from "../ui.js";
import { Several } from "./basics.js";
import * as column from "./columns.js";
import { List } from "./list.js";

const details = (text) => html`<${Several} parts=${text.split("; ")} few=${1} joint=";" />`;
const OPEN = [
  column.worker,
  column.text("Kind", "kind"),
  column.moment("Since", "at"),
  { ...column.prose("Detail", "detail"), cell: details },
  column.jobs("Jobs", (row) => row.jobs),
];
const RESOLVED = OPEN.toSpliced(3, 0, column.moment("Resolved", "resolved_at"));

export function FindingList({ resolved, ...list }) {
  return html`<${List} name=${resolved ? "resolved findings" : "open findings"}
    columns=${resolved ? RESOLVED : OPEN} order=${resolved ? "-Resolved" : "-Since"}
    rowKey=${(row) => [row.worker, row.kind, row.offset]} ...${list} />`;
}
