// One worker: its chart for any period, its episodes, its findings and its jobs.

import { to } from "../data/address.js";
import { count, resourcesOf } from "../data/amounts.js";
import { get, useAnswer, useTable } from "../data/answers.js";
import { time } from "../data/times.js";
import { Answered, Badge, Heading, Section, Use } from "../parts/basics.js";
import * as column from "../parts/columns.js";
import { Caveats, Faults, faultsOfAudit, isOpenDrift } from "../parts/faults.js";
import { FindingList } from "../parts/findings.js";
import { AsOf } from "../parts/form.js";
import { JobList } from "../parts/jobs.js";
import { List } from "../parts/list.js";
import { PoolStatus } from "../parts/pools.js";
import { html } from "../ui.js";
import { Episode, isChosen } from "./episode.js";
import { USUAL, useFigures, WorkerChart } from "./worker-chart.js";

const STATUSES = [
  column.status,
  column.moment("From", "started_at"),
  column.moment("Until", "ended_at"),
  column.prose("Reason", "reason"),
];

export function Worker({ address }) {
  const { worker, at } = address;
  const pools = useTable("pools", { worker });
  const removed = useTable("removed", { worker });
  const drift = useTable("drift", { worker });
  const findings = useTable("findings", { worker }).data ?? [];
  const audit = useAnswer((signal) => get("audit", { worker, until: at }, signal), at, 3);
  const figures = useFigures(address, drift.data);

  const [pool, gone] = [pools.data?.[0], removed.data?.[0]];
  const kind = (pool ?? gone)?.kind ?? "machine";
  const title = kind === "machine" ? worker : `${worker} (${kind})`;
  const episodes = audit.data?.episodes ?? [];
  const chosen = episodes.find((one) => isChosen(one, address));
  const statuses = (figures.data ?? figures.previous)?.statuses ?? [];

  const isUnlisted = pools.data && removed.data && !pool && !gone;
  if (isUnlisted && figures.data?.resources.length === 0 && !statuses.length)
    return html`<${Heading} title=${title} />
      <p>The log has no worker of this name. ${" "}
        <a href=${to("find", { name: worker })}>Look for similar names</a></p>`;

  const showPool = () =>
    pool
      ? html`<${Facts} pool=${pool} at=${at} isDrifting=${drift.data?.some(isOpenDrift)} />`
      : html`<p><${Badge}>not in the cluster<//> ${gone && describeRemoval(gone)}</p>`;

  const showAudit = (data) => html`
    <${Caveats} audit=${data} />
    <${Faults} name="episodes" rows=${faultsOfAudit(data)} size=${10} at=${at} order="-Since"
      shows=${["linkedPeak", "state", "since", "lasted", "cause", "sentence"]}
      marked=${(fault) => fault.episodes.includes(chosen)}
      csv=${["episodes", { worker, until: at }]} />`;

  return html`
    <${Heading} title=${address.episode ? `${title}: episode of ${time(address.episode)}` : title}>
      <${AsOf} />
    <//>
    <${Answered} answer=${pools}>${showPool}<//>
    <${Episode} address=${address} episode=${chosen}>
      <${WorkerChart} answer=${figures} episodes=${episodes} chosen=${chosen} />
    <//>
    <${Section} title="Episodes"><${Answered} answer=${audit}>${showAudit}<//><//>
    <${Section} title="Open findings" when=${findings.length}>
      <${FindingList} rows=${findings} size=${10} />
    <//>
    <${Jobs} address=${address} episodes=${episodes} hasRuns=${kind === "machine"} />
    <${Section} title="Statuses in this period" when=${statuses.length}>
      <${List} name="statuses" rows=${statuses} columns=${STATUSES} order="-From" size=${10} />
    <//>`;
}

function describeRemoval({ removed_at, reason }) {
  return `It was removed at ${time(removed_at)} UTC${reason ? `: ${reason}` : ""}.`;
}

function Facts({ pool, isDrifting, at }) {
  const fact = (term, text) => html`<div><dt>${term}</dt><dd>${text}</dd></div>`;
  const use = (name) => fact(`${name} in use`, html`<${Use} row=${pool} resource=${name} />`);
  const status = html`<${PoolStatus} pool=${pool} isDrifting=${isDrifting} /> ${pool.reason}`;
  return html`<dl class="facts">
    ${fact(at ? "Status" : "Status now", status)}
    ${pool.frozen_since && fact("Frozen since", time(pool.frozen_since))}
    ${fact("Jobs", count(pool.jobs))}
    ${resourcesOf([pool], "capacity", "in_use").map(use)}
  </dl>`;
}

function Jobs({ address: { worker, at, since, until, last = USUAL }, episodes, hasRuns }) {
  const blamed = new Set(episodes.flatMap((one) => one.steps.flatMap((step) => step.jobs)));
  const show = (rows) =>
    html`<${JobList} ofWorker rows=${rows} size=${25} marked=${(row) => blamed.has(row.job)}
      csv=${["tables/jobs", { worker, at }]} />`;
  const runs = to("jobs", { worker, since, until, last });
  return html`<${Section} title="Running jobs">
    <${Answered} answer=${useTable("jobs", { worker })}>${show}<//>
    ${hasRuns && html`<p><a href=${runs}>All that ran here in this period</a></p>`}
  <//>`;
}
