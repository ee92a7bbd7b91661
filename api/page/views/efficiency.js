// What jobs reserved, against what their samples show that they used.

import { count, excess, hours, hoursUnit, percent } from "../data/amounts.js";
import { getRows } from "../data/answers.js";
import { Answered, Heading, Legend } from "../parts/basics.js";
import * as column from "../parts/columns.js";
import { Field, Filters, Form, filtersIn, JOB_FILTERS, Select } from "../parts/form.js";
import { List } from "../parts/list.js";
import { describe, Period, usePeriodAnswer } from "../parts/period.js";
import { html } from "../ui.js";

const USUAL = "30d";
const GROUPS = [["user"], ["account"], ["partition"], ["qos", "QOS"], ["worker"], ["job"]];
const MOST_JOBS = 10_000;
const BARS = 10;

export function Efficiency({ address }) {
  const by = GROUPS.find(([name]) => name === address.by)?.[0] ?? "user";
  const { resource = "mem" } = address;
  const question = {
    ...filtersIn(address, JOB_FILTERS),
    by,
    resource,
    top: by === "job" ? MOST_JOBS : null,
  };

  async function load(period, signal) {
    const asked = { ...question, ...period };
    return { asked, rows: await getRows("efficiency", asked, signal) };
  }

  return html`
    <${Heading} title="Efficiency" />
    <${Period} usual=${USUAL} />
    <${Form} label="Which jobs">
      <${Select} label="By" name="by" options=${GROUPS} value=${by} />
      <${Field} label="Resource" name="resource" value=${resource} /><${Filters} names=${JOB_FILTERS} />
    <//>
    <${Answered} answer=${usePeriodAnswer(load, question, USUAL)} keeps>${show}<//>`;
}

function show({ period, asked, rows }) {
  const { by, resource, top } = asked;
  const hoursOf = (title, field) => column.resourceHours(title, field, resource);
  const columns = [
    ...(by === "job" ? ["job", "worker"] : [by]).map(column.label),
    hoursOf("Reserved", "reserved_seconds"),
    column.number("Mean use", "used_share", percent),
    column.number("Peak use", "peak_share", percent),
    hoursOf("Unneeded", (row) => excess(row.reserved_seconds, row.peak_seconds)),
    hoursOf("Unmeasured", "unmeasured_seconds"),
  ];
  return html`
    <p class="quiet">${describe(period)}. What was reserved beyond the peak was unneeded. Runs with
      no sample are unmeasured.</p>
    ${rows.length === top && html`<p class="notice">These are only the ${count(top)} worst.</p>`}
    <${Worst} rows=${rows.filter((row) => row.reserved_seconds > 0).slice(0, BARS)} by=${by}
      resource=${resource} />
    <${List} name="efficiency" rows=${rows} columns=${columns} csv=${["efficiency", asked]}
      rowKey=${(row) => [row[by], row.worker]}
        none="No job reserved ${resource} in this period." />`;
}

function Worst({ rows, by, resource }) {
  if (!rows.length) return null;
  const most = Math.max(...rows.flatMap((row) => [row.reserved_seconds, row.peak_seconds]));
  const part = (look, seconds) =>
    html`<span class=${look} style=${{ width: percent(seconds / most) }}></span>`;
  const bar = (row) => html`
    <dt>${row.alias ?? row[by] ?? `No ${by}`}</dt>
    <dd>
      <span class="nested">
        ${part("peak", row.peak_seconds)}
        ${part("full", row.used_seconds)}
        ${part("reserved", row.reserved_seconds)}
      </span>
      <span>${percent(row.peak_share)} of ${hours(resource, row.reserved_seconds)}</span>
    </dd>`;
  return html`<div class="card">
    <span class="quiet">The peak's share of the reserved ${hoursUnit(resource)}, with the most
      unneeded first</span>
    <dl class="bars">${rows.map(bar)}</dl>
    <${Legend} entries=${[["reserved", "Reserved"], ["peak", "Peak"], ["full", "Mean"]]} />
  </div>`;
}
