// The pools that are not machines.

import { Heading } from "../parts/basics.js";
import * as column from "../parts/columns.js";
import { AsOf } from "../parts/form.js";
import { PoolList } from "../parts/pools.js";
import { html } from "../ui.js";

const KINDS = ["account", "queue", "quota", "license"];
const LEADING = [{ ...column.worker, title: "Counter" }, column.text("Kind", "kind")];

export function Counters() {
  return html`
    <${Heading} title="Counters"><${AsOf} /><//>
    <${PoolList} name="counters" kinds=${KINDS} leading=${LEADING} order="Counter"
      none="The log declares no counter for an account, queue, quota or license." />`;
}
