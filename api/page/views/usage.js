// What jobs reserved and were charged, times how long they ran.

import {
  count,
  excess,
  figure,
  hours,
  hoursUnit,
  resourcesOf,
  secondsPerUnit,
} from "../data/amounts.js";
import { getRows } from "../data/answers.js";
import { Answered, Heading, ResourceChoices } from "../parts/basics.js";
import { BucketSelect, getBuckets, StackedBars } from "../parts/buckets.js";
import * as column from "../parts/columns.js";
import { Filters, Form, filtersIn, JOB_FILTERS, Select } from "../parts/form.js";
import { List } from "../parts/list.js";
import { describe, Period, usePeriodAnswer } from "../parts/period.js";
import { html } from "../ui.js";

const USUAL = "30d";
const GROUPS = [
  ["account"],
  ["user"],
  ["partition"],
  ["qos", "QOS"],
  ["worker"],
  ["account,user", "account and user"],
  ["tree", "account tree"],
];
const LAYERS = 6;

export function Usage({ address }) {
  const group = GROUPS.find(([name]) => name === address.by)?.[0] ?? "account";
  const [rollup, where] = [group === "tree" || undefined, filtersIn(address, JOB_FILTERS)];
  const by = rollup ? ["account"] : group.split(",");

  async function load(period, signal) {
    const asked = { ...where, ...period, by, rollup };
    const rows = await getRows("usage", asked, signal);
    const resources = resourcesOf(rows, "charged_seconds");
    const resource = address.resource ?? resources[0] ?? "cpu";
    // The rows of a roll-up overlap, so they cannot be stacked.
    const chart =
      !rollup &&
      (await loadChart({ ...where, ...period }, by[0], rows, resource, address.bucket, signal));
    return { asked, rows, resources, resource, chart };
  }

  function show({ period, asked, rows, resources, resource, chart }) {
    const hoursOf = (title, field, name) =>
      column.resourceHours(title, (row) => figure(row[field], name), name);
    const isEstimated = rows.some((row) => Number(figure(row.estimated_seconds, resource)));
    const columns = [
      ...asked.by.map(column.label),
      ...(asked.rollup ? [column.text("Parent", "parent")] : []),
      hoursOf("Reserved", "reserved_seconds", resource),
      hoursOf("Charged", "charged_seconds", resource),
      ...(isEstimated ? [hoursOf("Estimated", "estimated_seconds", resource)] : []),
    ];
    return html`
      <div class="tools">
        <${ResourceChoices} resources=${resources} current=${resource} />
        <span class="quiet">${describe(period)}.</span>
      </div>
      ${chart && html`<${UsageChart} resource=${resource} period=${period} ...${chart} />`}
      <${List} key=${resource} name="usage" rows=${rows} columns=${columns}
        order="-Reserved ${hoursUnit(resource)}" csv=${["usage", asked]}
        rowKey=${(row) => asked.by.map((name) => row[name])} none="No job ran in this period." />`;
  }

  const answer = usePeriodAnswer(load, [group, where, address.resource, address.bucket], USUAL);
  return html`
    <${Heading} title="Usage" />
    <${Period} usual=${USUAL} />
    <${Form} label="Which usage">
      <${Select} label="By" name="by" options=${GROUPS} value=${group} />
      <${BucketSelect} />
      <${Filters} names=${JOB_FILTERS} />
    <//>
    <${Answered} answer=${answer} keeps>${show}<//>`;
}

// The largest groups are asked for by name, since a row for every group and bucket can be too many.
async function loadChart(asked, label, rows, resource, chosen, signal) {
  const reserved = (row) => figure(row.reserved_seconds, resource);
  const totalOf = (some) => some.reduce((sum, row) => sum + Number(reserved(row)), 0);
  const ranked = [...Map.groupBy(rows, (row) => row[label])]
    .map(([name, some]) => ({ name, total: totalOf(some) }))
    .filter(({ total }) => total)
    .sort((a, b) => b.total - a.total)
    .map(({ name }) => name);
  const names = ranked.slice(0, LAYERS);
  if (!names.length) return null;
  const { bucket, rows: totals } = await getBuckets("usage", { ...asked, by: "" }, chosen, signal);
  const only = {
    [label]: names.map((name) => name ?? ""),
    ...(label === "worker" && { hosts: null }),
  };
  const parts = await getRows("usage", { ...asked, ...only, by: label, bucket }, signal);
  const byBucket = (some) => new Map(some.map((row) => [row.bucket, reserved(row)]));
  const layers = names.map((name) => [
    name ?? `No ${label}`,
    byBucket(parts.filter((row) => row[label] === name)),
  ]);
  const rest = byBucket(totals);
  // The log moves between the two answers, so the parts may come to more than the total.
  for (const row of parts) rest.set(row.bucket, excess(rest.get(row.bucket) ?? 0, reserved(row)));
  return {
    bucket,
    starts: totals.map((row) => row.bucket),
    layers,
    rest: ranked.length > LAYERS && rest,
  };
}

function UsageChart({ resource, period, bucket, starts, layers, rest }) {
  const layer = (name, look, seconds) => ({
    name,
    look,
    value: (start) => (seconds.get(start) ?? 0) / secondsPerUnit(resource),
    text: (start) => hours(resource, seconds.get(start) ?? 0),
  });
  const stack = layers.map(([name, seconds], place) => layer(name, `series-${place + 1}`, seconds));
  return html`<${StackedBars} title="Reserved ${hoursUnit(resource)} in each ${bucket}"
    period=${period} bucket=${bucket} starts=${starts}
    layers=${rest ? [...stack, layer("All others", "closed", rest)] : stack}
    tick=${(value) => count(value)} />`;
}
