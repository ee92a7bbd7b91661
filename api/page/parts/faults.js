// Lists of drift. One mistake is often an episode in each of several resources, and is one row.

import { to } from "../data/address.js";
import { byName, signed, sortKey } from "../data/amounts.js";
import { live } from "../data/live.js";
import { duration, iso, seconds } from "../data/times.js";
import { html } from "../ui.js";
import { Badge, Several } from "./basics.js";
import * as column from "./columns.js";
import { List } from "./list.js";

const HARMLESS = "awaiting-rebuild";

export function isOpenDrift({ resolved_at, cause }) {
  return !resolved_at && cause !== HARMLESS;
}

export function driftingWorkers(episodes = []) {
  return new Set(episodes.filter(isOpenDrift).map((one) => one.worker));
}

export function faultsOfAudit({ faults, episodes }) {
  return faults.map((fault) => ({
    ...fault,
    episodes: fault.episodes.map((place) => episodes[place]),
  }));
}

// Only an audit groups episodes into faults. For the `drift` table, those of one worker that began
// and ended together, for one cause, are taken as one.
export function faultsOfTable(episodes) {
  const alike = Map.groupBy(episodes, (one) =>
    JSON.stringify([one.worker, one.first_seen, one.resolved_at, one.cause]),
  );
  return [...alike.values()].map((episodes) => ({
    ...episodes[0],
    workers: [episodes[0].worker],
    episodes,
  }));
}

// Its worker's view, from a little before its first mistake until a little after its end.
function episodeAddress({ worker, resource, basis, first_seen, last_seen, resolved_at, steps }) {
  const first = Math.min(
    ...[first_seen, steps[0]?.since, steps[0]?.event?.at].filter(Boolean).map(seconds),
  );
  const last = seconds(resolved_at ?? last_seen);
  const margin = Math.max(10, (last - first) / 3);
  const [since, until] = [iso(Math.max(0, first - margin)), resolved_at && iso(last + margin)];
  return to("", { worker, resource, basis, episode: first_seen, since, until });
}

export function lasted({ first_seen, resolved_at }, at) {
  return Math.max(0, seconds(resolved_at ?? at ?? live.newest ?? first_seen) - seconds(first_seen));
}

export function State({ fault }) {
  return html`<${Badge} tone=${isOpenDrift(fault) ? "bad" : ""}>${stateOf(fault)}<//>`;
}

// An episode also ends, without having healed, when its worker is removed.
function stateOf({ cause, resolved_at, episodes }) {
  if (cause === HARMLESS) return "harmless";
  if (!resolved_at) return "open";
  return episodes.some((one) => one.worker_removed) ? "worker removed" : "resolved";
}

const peakOf = (one) => `${one.resource} ${signed(one.resource, one.peak)}`;
const blamed = (fault) =>
  [...new Set(fault.episodes.flatMap((one) => one.steps.flatMap((step) => step.jobs)))].sort(
    byName,
  );

const episodeLink = (episode, text) => html`<a href=${episodeAddress(episode)}>${text}</a>`;
const workerLink = (name, { episodes }) =>
  episodeLink(
    episodes.find((one) => one.worker === name),
    name,
  );

function peakColumn(show) {
  const bySize = ({ episodes }) => sortKey(episodes.map((one) => [one.resource, one.peak]));
  return column.text("Peak", bySize, {
    kind: "some",
    text: (_, { episodes }) => episodes.map(peakOf).join(", "),
    cell: (_, { episodes }) => html`<${Several} parts=${episodes.map(show)} />`,
  });
}

function columnsOf(at) {
  return {
    worker: { ...column.several("Worker", (fault) => fault.workers, workerLink), kind: undefined },
    state: column.text("State", stateOf, { cell: (_, fault) => html`<${State} fault=${fault} />` }),
    peak: peakColumn(peakOf),
    linkedPeak: peakColumn((one) => episodeLink(one, peakOf(one))),
    since: column.moment("Since", "first_seen"),
    resolved: column.moment("Ended", "resolved_at"),
    lasted: column.number("Lasted", (fault) => lasted(fault, at), duration),
    cause: column.text("Cause", "cause"),
    jobs: column.jobs("Jobs to blame", blamed),
    sentence: column.prose("What happened", "sentence"),
  };
}

// `shows` names the columns, and `at` is the moment that open faults have lasted until.
export function Faults({ shows, at, ...list }) {
  const columns = columnsOf(at);
  const key = ({ episodes: [one] }) => [one.worker, one.resource, one.basis, one.first_seen];
  return html`<${List} columns=${shows.map((name) => columns[name])} rowKey=${key} ...${list} />`;
}

export function Caveats({ audit }) {
  const short = audit.short_of_evidence;
  const replay = `An audit of the log itself may name more causes on ${short.join(", ")}.`;
  return [...audit.caveats, ...(short.length ? [replay] : [])].map(
    (one) => html`<p class="notice">${one}</p>`,
  );
}
