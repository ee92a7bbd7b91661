// What changed in the cluster itself.

import { to } from "../data/address.js";
import { getRows } from "../data/answers.js";
import { time } from "../data/times.js";
import { Answered, Heading, workerLink } from "../parts/basics.js";
import * as column from "../parts/columns.js";
import { List } from "../parts/list.js";
import { describe, Period, usePeriodAnswer } from "../parts/period.js";
import { html } from "../ui.js";

const USUAL = "30d";
const COLUMNS = [
  column.moment("Time", "at", {
    cell: (_, { at }) => html`<a href=${to("", { at })}>${time(at)}</a>`,
  }),
  column.text("Kind", "kind"),
  column.text("Name", "name", {
    cell: (name, { kind }) => (kind === "worker" ? workerLink(name) : name),
  }),
  column.text("Change", "change"),
  column.prose("Detail", "detail"),
];

const load = async (period, signal) => ({ rows: await getRows("changes", period, signal) });

export function Changes() {
  const show = ({ rows, period }) => html`
    <p class="quiet">${describe(period)}. A time leads to the cluster as it was then.</p>
    <${List} name="changes" rows=${rows} columns=${COLUMNS} order="-Time" csv=${["changes", period]}
      rowKey=${Object.values} none="Nothing changed in this period." />`;
  return html`
    <${Heading} title="Changes" />
    <${Period} usual=${USUAL} />
    <${Answered} answer=${usePeriodAnswer(load, [], USUAL, 10)}>${show}<//>`;
}
