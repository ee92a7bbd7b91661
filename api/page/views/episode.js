// One episode on its worker's view: what happened, in a sentence, in steps and event by event.

import { amended, to } from "../data/address.js";
import { amount, amounts, count, figure, minus, signed } from "../data/amounts.js";
import { get, useAnswer } from "../data/answers.js";
import { duration, exactTime, time } from "../data/times.js";
import { Answered, Badge, Download, Section } from "../parts/basics.js";
import * as column from "../parts/columns.js";
import { lasted, State } from "../parts/faults.js";
import { List } from "../parts/list.js";
import { html } from "../ui.js";

const eventText = (event) => event && `${event.type} at ${exactTime(event.at)}`;
const CANDIDATES = [
  column.text("Cause", "cause"),
  column.label("job"),
  column.text("Event", (row) => eventText(row.event)),
];

export function isChosen({ first_seen, resource, basis }, address) {
  return first_seen === address.episode && resource === address.resource && basis === address.basis;
}

// Its child, the chart, goes between the sentence and the details, or alone if none is chosen.
export function Episode({ address, episode, children }) {
  const { worker, resource, basis, episode: first_seen } = address;
  const asked = { worker, resource, basis, first_seen };
  const load = (signal) => get("explain", asked, signal);
  // It takes a replay, so it is asked again only for a new step or an end.
  const progress = [episode?.steps.at(-1)?.at, episode?.resolved_at];
  const answer = useAnswer(first_seen && load, [asked, progress]);
  const told = answer.data ?? answer.previous;
  const isThis = told?.episode && isChosen(told.episode, address);
  const summary = (data) =>
    html`<${Summary} episode=${episode ?? data.episode} sentence=${data.sentence}
      asked=${asked} />`;
  return html`
    ${first_seen && html`<${Answered} answer=${answer} keeps=${isThis}>${summary}<//>`}
    ${children}
    ${isThis && html`<${Details} ...${told} />`}`;
}

function Summary({ episode, sentence, asked }) {
  const { worker, resource, peak, first_seen, resolved_at, reports, steps } = episode;
  const ending = episode.worker_removed ? "the worker was removed" : "the figures agreed again";
  const extent = [
    `for ${duration(lasted(episode))}, in ${count(reports, "report")},`,
    `from ${time(first_seen)} UTC`,
    resolved_at ? `until ${ending} at ${time(resolved_at)}` : "on",
  ];
  const before = to("", { worker, resource, at: steps[0]?.since ?? first_seen });
  return html`<div class="card story">
    <p class="sentence">${sentence}</p>
    <p><${State} fault=${{ ...episode, episodes: [episode] }} /> Off by up
      to <b>${resource} ${signed(resource, peak)}</b> ${extent.join(" ")}.</p>
    <div class="tools">
      <${Download} path="export" parameters=${asked} name="bug-report.jsonl">
        Export for a bug report<//>
      <a href=${before}>The worker just before</a>
      <a href=${amended({ episode: null })}>Hide this episode</a>
      <span class="quiet">The export holds job ids, accounts and users.</span>
    </div>
  </div>`;
}

function Details({ episode, steps: sentences, timeline, cut_short }) {
  const { resource, steps, explanations, candidates } = episode;
  const offsets = new Set(explanations.map(({ event }) => event?.offset));
  const isSuspected = (entry) => entry.culprit || offsets.has(entry.offset);
  const stepColumns = [
    column.moment("Seen", "at"),
    column.number("Change", "amount", (value) => signed(resource, value)),
    column.text("Cause", "cause"),
    column.text("Event", (step) => eventText(step.event) ?? step.window.map(eventText).join(", "), {
      kind: "some",
    }),
    column.jobs("Jobs to blame", (step) => step.jobs),
    column.jobs("Suspects", (step) => step.suspects),
  ];
  const inWords = html`<details><summary>The steps in words</summary>
    <ol>${sentences.map((one) => html`<li>${one}</li>`)}</ol></details>`;
  const someOf = `These are the first of ${count(candidates)} mistakes that fit the amounts.`;
  return html`
    <${Section} title="Steps">
      <${List} name="steps" rows=${steps} columns=${stepColumns} size=${10} />
      ${sentences.length > 1 && inWords}
    <//>
    <${Section} title="Candidates">
      ${candidates > explanations.length && html`<p class="quiet">${someOf}</p>`}
      <${List} name="candidates" rows=${explanations} columns=${CANDIDATES} size=${10}
        none="No known mistake fits the amounts." />
    <//>
    <${Section} title="Event by event">
      ${cut_short && html`<p class="notice">The later events are only in the export.</p>`}
      <${List} name="events" rows=${timeline} columns=${timelineColumns(episode)} size=${25}
        rowKey=${(row) => row.offset} marked=${isSuspected} opensAt=${isSuspected} />
    <//>`;
}

function timelineColumns({ resource, job }) {
  const ledger = (entry) => figure(entry.ledger, resource);
  const reported = (entry) =>
    entry.reported && Object.hasOwn(entry.reported, resource) ? entry.reported[resource] : null;
  const size = (value) => amount(resource, value);
  const type = (_, entry) =>
    html`${entry.type} ${entry.culprit && html`<${Badge} tone="bad">culprit<//>`}`;
  return [
    column.moment("Time", "at", { exact: true }),
    column.text("Event", (entry) => entry.type + (entry.culprit ? " culprit" : ""), { cell: type }),
    column.number("Ledger", ledger, size),
    column.number("Scheduler", reported, size),
    column.number(
      "Difference",
      (entry) => (reported(entry) === null ? null : minus(reported(entry), ledger(entry))),
      (value) => signed(resource, value),
    ),
    column.status,
    column.prose("Detail", ({ event, refused }) =>
      [detailOf(event, job), refused].filter(Boolean).join("; "),
    ),
    column.number("Offset", "offset", String),
  ];
}

function detailOf(event, blamed) {
  if (event.job) return `job ${event.job}${event.reserved ? `: ${amounts(event.reserved)}` : ""}`;
  if (event.type === "resync")
    return `${count(event.jobs.length, "job")}${event.complete ? ", complete" : ""}`;
  if (event.type === "rusage") return samplesOf(event.usage, blamed);
  if (event.capacity) return amounts(event.capacity);
  return event.reason ?? event.round?.toString();
}

// Those of the job that is blamed, or else how many there are.
function samplesOf(usage, job) {
  const sampled = Object.entries(usage).filter(([, samples]) => Object.hasOwn(samples, job));
  const show = (name, sample) =>
    sample !== null && sample >= 0 && sample <= Number.MAX_SAFE_INTEGER
      ? amount(name, sample)
      : "not measured";
  const texts = sampled.map(([name, samples]) => `${name} ${show(name, samples[job])}`);
  if (job && texts.length) return `job ${job}: ${texts.join(", ")}`;
  return count(Object.values(usage).flatMap(Object.keys).length, "sample");
}
