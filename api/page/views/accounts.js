// What each account's jobs hold now.

import { resourcesOf } from "../data/amounts.js";
import { useTable } from "../data/answers.js";
import { Answered, Heading } from "../parts/basics.js";
import * as column from "../parts/columns.js";
import { AsOf } from "../parts/form.js";
import { List } from "../parts/list.js";
import { html } from "../ui.js";

function columnsOf(rows) {
  return [
    column.label("account"),
    column.text("Parent", "parent"),
    column.number("Jobs", "jobs"),
    ...resourcesOf(rows, "in_use").flatMap((resource) => [
      column.inUse(resource),
      column.resourceAmount("free", "free", resource),
    ]),
  ];
}

export function Accounts({ address: { at } }) {
  return html`
    <${Heading} title="Accounts"><${AsOf} /><//>
    <${Answered} answer=${useTable("accounts")}>${(rows) =>
      html`<${List} name="accounts" rows=${rows} columns=${columnsOf(rows)}
        rowKey=${(row) => row.account}
        csv=${["tables/accounts", { at }]} />`}<//>
    <p class="quiet">An account's capacity, and what is free, are those of the partitions that admit
      it.</p>`;
}
