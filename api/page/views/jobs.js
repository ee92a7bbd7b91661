// The jobs that are running, and the runs of a period, by job, account, user, partition or worker.

import { amended, to } from "../data/address.js";
import { count } from "../data/amounts.js";
import { getRows, useTable } from "../data/answers.js";
import { useLive } from "../data/live.js";
import { Answered, Heading, Section } from "../parts/basics.js";
import { AsOf, Filters, Form, filtersIn, JOB_FILTERS } from "../parts/form.js";
import { JobList, RunList } from "../parts/jobs.js";
import { describe, Period, usePeriodAnswer } from "../parts/period.js";
import { html } from "../ui.js";

const MOST_UNASKED = 20_000; // Jobs. So many are 6 MB.

export function Jobs({ address }) {
  const where = filtersIn(address, [...JOB_FILTERS, "worker"]);
  const isFiltered = Object.keys(where).length > 0;
  const { job, ...labels } = where;
  const title = Object.entries(where).map(
    ([name, value]) => `${name === "hosts" ? "workers" : name} ${value}`,
  );
  const links = html`<p class="links">
    <a href=${to("usage", where)}>Their usage</a>
    <a href=${to("efficiency", where)}>Their efficiency</a>
  </p>`;
  const isWanted = isFiltered || address.all;
  return html`
    <${Heading} title=${isFiltered ? `Jobs: ${title.join(", ")}` : "Jobs"}><${AsOf} /><//>
    <${Form} label="Which jobs" clears=${{ worker: null }}><${Filters} names=${JOB_FILTERS} /><//>
    ${isFiltered && !where.worker && links}
    ${!job && html`<${Running} where=${labels} isWanted=${isWanted} at=${address.at} />`}
    ${isFiltered && html`<${Runs} where=${where} usual=${job ? "all" : "24h"} />`}`;
}

function Running({ where, isWanted, at }) {
  const { pools } = useLive().tables;
  const total = pools?.reduce((sum, pool) => sum + (pool.kind === "machine" ? pool.jobs : 0), 0);
  const asked = { ...where, kind: "machine" };
  const jobs = useTable("jobs", isWanted || total <= MOST_UNASKED ? asked : null);
  const show = (rows) =>
    html`<${JobList} rows=${rows} size=${25} csv=${["tables/jobs", { ...asked, at }]} />`;
  const offer = html`<p>${count(total)} are running. Name some above,
    or <a href=${amended({ all: "yes" })}>list them all</a>.</p>`;
  return html`<${Section} title="Running">
    ${!isWanted && total > MOST_UNASKED ? offer : html`<${Answered} answer=${jobs}>${show}<//>`}
  <//>`;
}

// These also find a job by its alias, and an array's tasks by its id, which the table does not.
function Runs({ where, usual }) {
  const load = async (period, signal) => ({
    rows: await getRows("runs", { ...where, ...period }, signal),
  });
  const answer = usePeriodAnswer(load, where, usual, 10);
  return html`<${Section} title="Runs">
    <${Period} usual=${usual} />
    <${Answered} answer=${answer}>${({ rows, period }) =>
      html`<p class="quiet">${describe(period)}. A run with no end is still running.</p>
        <${RunList} rows=${rows} size=${25} csv=${["runs", { ...where, ...period }]} />`}<//>
  <//>`;
}
