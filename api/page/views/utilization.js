// Where the machines' capacity went.

import { figure, percent, resourcesOf } from "../data/amounts.js";
import { getRows } from "../data/answers.js";
import { Answered, Bar, Heading, ResourceChoices } from "../parts/basics.js";
import { BucketSelect, getBuckets, StackedBars } from "../parts/buckets.js";
import * as column from "../parts/columns.js";
import { Filters, Form, filtersIn, Select } from "../parts/form.js";
import { List } from "../parts/list.js";
import { describe, Period, usePeriodAnswer } from "../parts/period.js";
import { html } from "../ui.js";

const USUAL = "30d";
const FILTERS = ["partition", "hosts"];
const GROUPS = [["", "the whole cluster"], ["partition"], ["worker"]];
const STATES = [
  ["allocated", "full"],
  ["idle", "idle"],
  ["drained", "closed"],
  ["down", "frozen"],
];

export function Utilization({ address }) {
  const by = GROUPS.find(([name]) => name === address.by)?.[0] ?? "";
  const where = filtersIn(address, FILTERS);

  async function load(period, signal) {
    const asked = { ...where, ...period, by };
    const rows = await getRows("utilization", asked, signal);
    return {
      asked,
      rows,
      chart: await getBuckets("utilization", { ...asked, by: "" }, address.bucket, signal),
    };
  }

  function show({ period, asked, rows, chart }) {
    const resources = resourcesOf(rows, "seconds");
    const resource = address.resource ?? resources[0] ?? "cpu";
    const columns = [
      ...(asked.by ? [column.label(asked.by)] : []),
      column.text("State", "state"),
      column.text("Reason", "reason", { kind: "some" }),
      column.resourceHours("Total", (row) => figure(row.seconds, resource), resource),
      column.number("Share", (row) => figure(row.share, resource), percent, {
        cell: (share) => html`${percent(share)}<${Bar} share=${share} />`,
      }),
    ];
    return html`
      <div class="tools">
        <${ResourceChoices} resources=${resources} current=${resource} />
        <span class="quiet">${describe(period)}.</span>
      </div>
      <${Shares} resource=${resource} period=${period} ...${chart} />
      <${List} key=${resource} name="utilization" rows=${rows} columns=${columns}
        csv=${["utilization", asked]}
        none="No worker offered capacity in this period." />`;
  }

  const answer = usePeriodAnswer(load, [by, where, address.bucket], USUAL);
  return html`
    <${Heading} title="Utilization" />
    <${Period} usual=${USUAL} />
    <${Form} label="Which capacity">
      <${Select} label="By" name="by" options=${GROUPS} value=${by} />
      <${BucketSelect} />
      <${Filters} names=${FILTERS} />
    <//>
    <${Answered} answer=${answer} keeps>${show}<//>`;
}

function Shares({ resource, period, bucket, rows }) {
  const buckets = Map.groupBy(rows, (row) => row.bucket);
  const layers = STATES.map(([name, look]) => {
    const value = (start) =>
      buckets
        .get(start)
        .reduce(
          (sum, row) => sum + (row.state === name ? Number(figure(row.share, resource)) : 0),
          0,
        );
    return { name, look, value, text: (start) => percent(value(start)) };
  });
  return html`<${StackedBars} title="Share of ${resource} in each ${bucket}" bucket=${bucket}
    period=${period} starts=${[...buckets.keys()]}
    layers=${layers} high=${1} tick=${(share) => `${Math.round(100 * share)}%`} />`;
}
