// The kinds of column that several lists have. `field` is a row's field, or a function of the row.

import { amount, amounts, count, figure, hours, hoursUnit, sortKey } from "../data/amounts.js";
import { exactTime, seconds, time } from "../data/times.js";
import { html } from "../ui.js";
import { jobsLink, Several, StatusBadge, Use, workerLink } from "./basics.js";

const LABELS = { account: "Account", user: "User", partition: "Partition", qos: "QOS" };

export function text(title, field, more) {
  return { title, value: typeof field === "string" ? (row) => row[field] : field, ...more };
}

export function prose(title, field) {
  return text(title, field, { kind: "prose" });
}

export function number(title, field, show = (value) => count(value), more = {}) {
  return text(title, field, { kind: "number", text: show, ...more });
}

export function moment(title, field, { exact, ...more } = {}) {
  const show = (_, row) => (exact ? exactTime : time)(row[field]);
  return text(title, (row) => row[field] && seconds(row[field]), {
    kind: "time",
    text: show,
    ...more,
  });
}

export const worker = text("Worker", "worker", { cell: workerLink });

export const status = text("Status", "status", {
  cell: (value) => html`<${StatusBadge} status=${value} />`,
});

export const job = text("Job", (row) => row.alias ?? row.job, {
  text: (name, row) => `${name} ${row.job}`,
  cell: (name) => jobsLink("job", name),
});

// `items(row)` is a list, and `show(item, row)` gives the link of each.
export function several(title, items, show) {
  const cell = (_, row) => html`<${Several} parts=${items(row).map((one) => show(one, row))} />`;
  return text(title, (row) => items(row).join(", "), { cell, kind: "some" });
}

export function jobs(title, ids) {
  return several(title, ids, (id) => jobsLink("job", id));
}

export function label(name) {
  if (name === "worker") return worker;
  if (name === "job") return job;
  return text(LABELS[name], name, { cell: (value) => jobsLink(name, value) });
}

export function allAmounts(title, field) {
  return text(title, (row) => sortKey(Object.entries(row[field])), {
    text: (_, row) => amounts(row[field]),
  });
}

export function resourceAmount(title, field, resource) {
  const show = (value) => amount(resource, value);
  return number(`${resource} ${title}`, (row) => figure(row[field], resource), show);
}

export function resourceHours(title, field, resource) {
  const show = (value) => hours(resource, value);
  return number(`${title} ${hoursUnit(resource)}`, field, show);
}

export function inUse(resource) {
  const cell = (_, row) => html`<${Use} row=${row} resource=${resource} />`;
  const has = (row) => [row.capacity, row.in_use].some((one) => Number(figure(one, resource)));
  const value = (row) => (has(row) ? figure(row.in_use, resource) : null);
  return { ...resourceAmount("in use", "in_use", resource), value, cell };
}

export const devices = text("Devices", (row) =>
  Object.entries(row.devices)
    .map(([resource, ids]) => `${resource} ${ids.join("+")}`)
    .join(", "),
);
