// A period is `since` and `until` in the address, or else the `last` so long before the newest
// event. That is not the wall clock, so that a log which has ended still shows something.

import { amended, go, here } from "../data/address.js";
import { useAnswer } from "../data/answers.js";
import { live } from "../data/live.js";
import { iso, seconds, time } from "../data/times.js";
import { html, useState } from "../ui.js";
import { Choices } from "./basics.js";
import { Form, TimeField } from "./form.js";

const LENGTHS = new Map([
  ["1h", 3600],
  ["24h", 86400],
  ["7d", 7 * 86400],
  ["30d", 30 * 86400],
  ["1y", 365 * 86400],
]);

function periodOf({ since, until, last, at }) {
  if (since || until) return { since, until: until ?? at };
  const end = at ?? live.newest;
  const start = seconds(end) - LENGTHS.get(last);
  return { since: start > 0 ? iso(start) : undefined, until: at };
}

// As useAnswer. `load` is also given the period as it is at each asking, and the data has it too.
export function usePeriodAnswer(load, about, usual, every = 30) {
  const { since, until, last = usual, at } = here();
  const chosen = { since, until, last, at };
  async function loadPeriod(signal) {
    const period = periodOf(chosen);
    return { period, ...(await load(period, signal)) };
  }
  return useAnswer(load && loadPeriod, [chosen, about], every);
}

export function showPeriod(since, until) {
  const [first, last] = [Math.max(0, since), Math.max(since + 1, Math.ceil(until))];
  go(amended({ since: iso(first), until: iso(last), last: null }));
}

export function describe({ since, until }) {
  if (!until) return since ? `Since ${time(since)} UTC` : "Since the start";
  return `From ${time(since) ?? "the start"} until ${time(until)} UTC`;
}

export function Period({ usual, children }) {
  const { since, until, last = usual } = here();
  const [isOpened, open] = useState(false);
  const isOpen = isOpened || Boolean(since || until);
  const toggle = html`<button aria-expanded=${isOpen} onClick=${() => open(!isOpen)}>
    Other period</button>`;
  const options = [...LENGTHS.keys(), "all"];
  return html`<div class="period">
    ${children}
    <${Choices} label="Period before the newest event" name="last" options=${options}
      current=${since || until ? null : last} clears=${{ since: null, until: null }} />
    ${!since && !until && toggle}
    ${
      isOpen &&
      html`<${Form} label="Period" action="Set" clears=${{ last: null }}>
        <${TimeField} label="From (UTC)" name="since" /><${TimeField} label="Until" name="until" />
      <//>`
    }
  </div>`;
}
