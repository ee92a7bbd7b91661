// The audit of a period.

import { count } from "../data/amounts.js";
import { get } from "../data/answers.js";
import { Answered, Heading } from "../parts/basics.js";
import { Caveats, Faults, faultsOfAudit } from "../parts/faults.js";
import { describe, Period, usePeriodAnswer } from "../parts/period.js";
import { html } from "../ui.js";

const USUAL = "7d";

async function load(period, signal) {
  const audit = await get("audit", period, signal);
  return { audit, faults: faultsOfAudit(audit) };
}

export function Episodes({ address }) {
  const answer = usePeriodAnswer(load, [], USUAL, 5);
  const show = ({ period, audit, faults }) => html`
    <p class="quiet">${describe(period)}, ${count(audit.reports_compared, "report")} gave
      ${" "}${count(audit.episodes.length, "episode")}. Those that are one mistake share a row.</p>
    <${Caveats} audit=${audit} />
    <${Faults} name="episodes" rows=${faults} at=${address.at} csv=${["episodes", period]}
      shows=${["worker", "state", "peak", "since", "lasted", "cause", "sentence"]}
      none="No episodes in this period." />`;
  return html`
    <${Heading} title="Episodes" />
    <${Period} usual=${USUAL} />
    <${Answered} answer=${answer}>${show}<//>`;
}
