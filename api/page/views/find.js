// Whatever has some text in its name, now or in the past.

import { get, getRows, useAnswer, useTable } from "../data/answers.js";
import { Answered, Heading, jobsLink, Section, workerLink } from "../parts/basics.js";
import * as column from "../parts/columns.js";
import { List } from "../parts/list.js";
import { html } from "../ui.js";

const KINDS = ["worker", "account", "user", "partition", "job"];
const MOST_NAMES = 1000; // Of one kind, in an answer.
const link = (name, { kind }) => (kind === "worker" ? workerLink(name) : jobsLink(kind, name));
const NAMES = [column.text("Name", "name", { cell: link }), column.text("Kind", "kind")];
const POOLS = [column.worker, column.text("Kind", "kind"), column.status];

async function findNames(text, signal) {
  const found = [];
  for (const kind of KINDS) {
    const rows = await getRows("names", { by: kind, containing: text }, signal);
    found.push(rows.map(({ name }) => ({ name, kind })));
  }
  // A job that has an alias is listed by that, and an array only by its tasks.
  const { total } = await get("runs", { job: text, limit: 1 }, signal);
  if (total && !found.at(-1).some(({ name }) => name === text))
    found.push([{ name: text, kind: "job" }]);
  return found;
}

export function Find({ address: { name: text = "" } }) {
  const pools = useTable("pools");
  const names = useAnswer((signal) => findNames(text, signal), text);
  const has = (name) => name.toLowerCase().includes(text.toLowerCase());
  const exactFirst = (rows, field) =>
    rows.toSorted((a, b) => (b[field] === text) - (a[field] === text));

  function showNames(found) {
    const listed = new Set(pools.data?.map((pool) => pool.worker));
    const rows = found.flat().filter(({ name, kind }) => kind !== "worker" || !listed.has(name));
    const isCut = found.some(
      (some, place) => some.length === MOST_NAMES && KINDS[place] !== "worker",
    );
    return html`
      ${isCut && html`<p class="notice">Some kinds have over 1,000. Type more of the name.</p>`}
      <${List} name="names" rows=${exactFirst(rows, "name")} columns=${NAMES} size=${25}
        none="None has that in its name." />`;
  }

  return html`
    <${Heading} title="Names with “${text}”" />
    <${Section} title="Workers and counters">
      <${Answered} answer=${pools}>${(rows) =>
        html`<${List} name="workers" columns=${POOLS} size=${10} none="None has that in its name."
          rows=${exactFirst(
            rows.filter((pool) => has(pool.worker)),
            "worker",
          )} rowKey=${(row) => row.worker} />`}<//>
    <//>
    <${Section} title="Jobs, accounts, users, partitions and past workers">
      <${Answered} answer=${names}>${showNames}<//>
    <//>`;
}
