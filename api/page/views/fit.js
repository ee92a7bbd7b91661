// Which of a partition's workers could take a request now, and why each other could not.

import { count } from "../data/amounts.js";
import { getRows, useAnswer } from "../data/answers.js";
import { Answered, Badge, Heading } from "../parts/basics.js";
import * as column from "../parts/columns.js";
import { Field, Form } from "../parts/form.js";
import { List } from "../parts/list.js";
import { html } from "../ui.js";

const badge = (text, { fits }) => html`<${Badge} tone=${fits ? "good" : ""}>${text}<//>`;
const COLUMNS = [
  column.worker,
  column.text("Fits", (row) => (row.fits ? "yes" : "no"), { cell: badge }),
  column.prose("Why not", "reason"),
];

function useNames(table, field) {
  const { data } = useAnswer((signal) => getRows(`tables/${table}`, {}, signal), table);
  return data?.map((row) => row[field]).filter(Boolean) ?? [];
}

export function Fit({ address: { account, partition, need, minutes } }) {
  const asked = { account, partition, need, seconds: minutes && 60 * minutes };
  const isAsked = account && partition && need;
  const answer = useAnswer(isAsked && ((signal) => getRows("fit", asked, signal)), asked, 5);
  const show = (rows) => html`
    <p><b>${count(rows.filter((row) => row.fits).length)} of ${count(rows.length, "worker")}</b>
      ${" "}could take it now.</p>
    <${List} name="workers" rows=${rows} columns=${COLUMNS} order="-Fits"
      rowKey=${(row) => row.worker} csv=${["fit", asked]} />`;
  return html`
    <${Heading} title="Fit" />
    <${Form} label="Request" action="Check">
      <${Field} label="Account" name="account" required
        suggestions=${useNames("accounts", "account")} />
      <${Field} label="Partition" name="partition" required
        suggestions=${useNames("partitions", "partition")} />
      <${Field} label="Needs" name="need" required placeholder="cpu=8,mem=16G" />
      <${Field} label="Time limit in minutes" name="minutes" type="number" min="1"
        placeholder="default" />
    <//>
    ${
      isAsked
        ? html`<${Answered} answer=${answer}>${show}<//>`
        : html`<p class="quiet">Say what a job needs on one worker, to see which workers could take
          it and why the others could not.</p>`
    }`;
}
