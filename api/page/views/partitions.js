// The cluster's partitions, each the sum of its machines.

import { resourcesOf } from "../data/amounts.js";
import { useTable } from "../data/answers.js";
import { Answered, Heading } from "../parts/basics.js";
import * as column from "../parts/columns.js";
import { AsOf } from "../parts/form.js";
import { List } from "../parts/list.js";
import { html } from "../ui.js";

function admitted({ accounts, denied_accounts }) {
  const denied = denied_accounts?.length ? ` but ${denied_accounts.join(", ")}` : "";
  return (accounts?.length ? accounts.join(", ") : "all") + denied;
}

function columnsOf(rows) {
  return [
    column.label("partition"),
    column.text("State", "state"),
    column.number("Workers", "workers"),
    column.number("Frozen", "frozen_workers"),
    column.number("Unknown", "unknown_workers"),
    ...resourcesOf(rows, "capacity", "in_use").flatMap((resource) => [
      column.inUse(resource),
      column.resourceAmount("free", "free", resource),
    ]),
    column.text("Accounts", admitted, { kind: "some" }),
  ];
}

export function Partitions({ address: { at } }) {
  return html`
    <${Heading} title="Partitions"><${AsOf} /><//>
    <${Answered} answer=${useTable("partitions")}>${(rows) =>
      html`<${List} name="partitions" rows=${rows} columns=${columnsOf(rows)}
        rowKey=${(row) => row.partition}
        csv=${["tables/partitions", { at }]} />`}<//>
    <p class="quiet">Only workers that are OK have anything free. An unknown worker is one that the
      partition names and the log has not seen.</p>`;
}
