// A list of pools: of machines, or of other counters.

import { here } from "../data/address.js";
import { resourcesOf } from "../data/amounts.js";
import { useTable } from "../data/answers.js";
import { html, useMemo } from "../ui.js";
import { Answered, Badge, StatusBadge } from "./basics.js";
import * as column from "./columns.js";
import { driftingWorkers } from "./faults.js";
import { List } from "./list.js";

export function PoolStatus({ pool, isDrifting }) {
  return html`<${StatusBadge} status=${pool.status} />
    ${pool.frozen && html` <${Badge} tone="warn">frozen<//>`}
    ${isDrifting && html` <${Badge} tone="bad">drifting<//>`}`;
}

const status = column.text(
  "Status",
  (row) => `${row.status}${row.frozen ? " frozen" : ""}${row.isDrifting ? " drifting" : ""}`,
  { cell: (_, row) => html`<${PoolStatus} pool=${row} isDrifting=${row.isDrifting} />` },
);

// `leading` are the columns before the status.
export function PoolList({ kinds, leading, ...list }) {
  const [pools, drift] = [useTable("pools"), useTable("drift")];
  const [rows, resources] = useMemo(() => {
    const drifting = driftingWorkers(drift.data);
    const some = (pools.data ?? []).filter((pool) => kinds.includes(pool.kind));
    const marked = some.map((pool) => ({ ...pool, isDrifting: drifting.has(pool.worker) }));
    return [marked, resourcesOf(some, "capacity", "in_use")];
  }, [pools.data, drift.data]);
  const columns = [
    ...leading,
    status,
    column.number("Jobs", "jobs"),
    ...resources.map(column.inUse),
    column.text("Reason", "reason", { kind: "some" }),
  ];
  const answer = { data: drift.data && pools.data, error: pools.error ?? drift.error };
  return html`<${Answered} answer=${answer}>${() =>
    html`<${List} rows=${rows} columns=${columns} rowKey=${(row) => row.worker}
      csv=${["tables/pools", { kind: kinds, at: here().at }]} ...${list} />`}<//>`;
}
