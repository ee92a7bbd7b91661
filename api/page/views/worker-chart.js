// The chart on a worker's view: what it asks for, and the controls around it.

import { amended } from "../data/address.js";
import { inUsualOrder } from "../data/amounts.js";
import { getRows } from "../data/answers.js";
import { live } from "../data/live.js";
import { seconds } from "../data/times.js";
import { Answered, Choices } from "../parts/basics.js";
import { isOpenDrift } from "../parts/faults.js";
import { FigureChart } from "../parts/figures.js";
import { Period, usePeriodAnswer } from "../parts/period.js";
import { html, useRef } from "../ui.js";

export const USUAL = "24h";
const POINTS = 1000;

// With no resource in the address it takes one that drifts, and then stays on that.
export function useFigures(address, episodes = []) {
  const { worker } = address;
  const [known, usual] = [useRef(), useRef()];
  known.current = episodes;

  async function load(period, signal) {
    const names = await getRows("names", { worker, by: "resource" }, signal);
    const resources = inUsualOrder(names.map((row) => row.name));
    const drifted = known.current.find(isOpenDrift) ?? known.current[0];
    usual.current ??= drifted ?? (resources[0] && { resource: resources[0] });
    const resource = address.resource ?? usual.current?.resource ?? "cpu";
    const rows = await getRows("figures", { worker, resource, points: POINTS, ...period }, signal);
    const statuses = await getRows("statuses", { worker, ...period }, signal);

    const bases = [...new Set(rows.filter((row) => row.reports).map((row) => row.basis))];
    const basis = [address.basis, usual.current?.basis, ...bases].find((one) =>
      bases.includes(one),
    );
    const series = (name) =>
      rows
        .filter((row) => row.basis === name)
        .map((row) => ({ ...row, from: seconds(row.first_at), to: seconds(row.last_at) }));
    const reports = series(basis);
    const held = series(!basis || basis === "charged" ? "usage_charged" : "usage_reserved");

    // A period that counts back from the newest event is cut down to the part that has data.
    const times = [reports[0]?.from, reports.at(-1)?.to, held[0]?.from, held.at(-1)?.to];
    times.push(seconds(statuses[0]?.started_at), seconds(address.at ?? live.newest));
    const [first, end] = [Math.min, Math.max].map((pick) => pick(...times.filter(Number.isFinite)));
    const from = address.since
      ? seconds(period.since)
      : Math.max(first, seconds(period.since) || 0);
    const range = [from, Math.max(from + 1, period.until ? seconds(period.until) : end)];
    return { resources, resource, bases, basis, reports, held, statuses, range, end };
  }

  return usePeriodAnswer(load, [address.resource, address.basis], USUAL, 3);
}

export function WorkerChart({ answer, episodes, chosen }) {
  const shown = answer.data ?? answer.previous;
  const choices = (label, name, names) =>
    html`<${Choices} label=${label} name=${name} options=${names} current=${shown[name]}
      clears=${{ episode: null }} />`;
  const marks = (chosen?.steps ?? []).flatMap(({ event }) =>
    event ? [{ at: seconds(event.at), text: `culprit: ${event.type}` }] : [],
  );

  function show(data) {
    const { resource, basis, reports, period, range } = data;
    const all = amended({ last: "all", since: null, until: null });
    const unreported = html`<p class="quiet">
      The scheduler has not reported on ${resource} in this period, so there is nothing to compare.
      ${" "}${period.since && html`<a href=${all}>Show all time</a>`}</p>`;
    return html`
      ${!reports.length && unreported}
      ${
        range.every(Number.isFinite) &&
        html`<${FigureChart} ...${data} key=${chosen?.first_seen} marks=${marks}
          start=${chosen && seconds(chosen.first_seen)}
          episodes=${episodes.filter((one) => one.resource === resource && one.basis === basis)} />`
      }`;
  }

  return html`<div class="card">
    <${Period} usual=${USUAL}>
      ${shown && choices("Resource", "resource", shown.resources)}
      ${shown && choices("Basis", "basis", shown.bases)}
    <//>
    <${Answered} answer=${answer} keeps>${show}<//>
  </div>`;
}
