// The machines, and those that were removed.

import { useTable } from "../data/answers.js";
import { Heading, Section } from "../parts/basics.js";
import * as column from "../parts/columns.js";
import { AsOf } from "../parts/form.js";
import { List } from "../parts/list.js";
import { PoolList } from "../parts/pools.js";
import { html } from "../ui.js";

const REMOVED = [
  column.worker,
  column.moment("Removed", "removed_at"),
  column.prose("Reason", "reason"),
];

export function Workers() {
  const { data: removed = [] } = useTable("removed", { kind: "machine" });
  return html`
    <${Heading} title="Workers"><${AsOf} /><//>
    <${PoolList} name="workers" kinds=${["machine"]} leading=${[column.worker]} order="Worker" />
    <${Section} title="Removed lately" when=${removed.length}>
      <${List} name="removed workers" rows=${removed} columns=${REMOVED} order="-Removed"
        size=${10} rowKey=${(row) => row.worker} />
    <//>`;
}
