// How fresh the figures are. It stays at the top of the window, whatever is scrolled.

import { amended, here } from "../data/address.js";
import { count } from "../data/amounts.js";
import { useLive } from "../data/live.js";
import { duration, seconds, time } from "../data/times.js";
import { html, useEffect, useState } from "../ui.js";

const QUIET_SECONDS = 75; // A bridge polls every 30 s, so it has missed two.
const UNHEARD_SECONDS = 10; // As after this machine has slept, before the feed has noticed.

function useFreshness() {
  const { clock, heardAt, trouble, newest } = useLive();
  const [, tick] = useState();
  useEffect(() => {
    const timer = setInterval(() => tick({}), 1000);
    return () => clearInterval(timer);
  }, []);
  const unheard = (Date.now() - heardAt) / 1000;
  const reason = trouble ?? clock?.reason ?? (unheard > UNHEARD_SECONDS && "the service is silent");
  return { clock, newest, reason, age: newest && seconds(clock.now) + unheard - seconds(newest) };
}

export function Freshness() {
  const { clock, newest, reason, age } = useFreshness();
  const text = newest
    ? `Newest event ${duration(age)} ago`
    : clock && !reason
      ? "No events yet"
      : "Connecting";
  const tone = reason ? "bad" : newest && age <= QUIET_SECONDS ? "good" : "warn";
  return html`<span class="freshness ${tone}" title=${newest && `${time(newest)} UTC`}>${text}</span>`;
}

// None of these sentences counts seconds, or a screen reader would never stop.
function warning({ clock, newest, reason, age }) {
  if (reason) {
    const last = newest ? ` The newest event known is of ${time(newest)} UTC.` : "";
    return `Not up to date: ${reason.replace(/\.$/, "")}.${last}`;
  }
  if (age > QUIET_SECONDS)
    return `No event since ${time(newest)} UTC, so the figures are of then. If the cluster is running, check its bridge or producer.`;
  if (!clock?.silent_workers) return null;
  const partitions = Object.keys(clock.silent_partitions);
  const where = partitions.length ? `, among them all of partition ${partitions.join(", ")}` : "";
  return `Nothing has come from ${count(clock.silent_workers, "worker")} for over 5 minutes${where}.`;
}

export function Warnings({ isTimeless }) {
  const freshness = useFreshness();
  const { at } = here();
  const isPast = at && !isTimeless;
  const text = isPast && !freshness.reason ? null : warning(freshness);
  return html`
    <div role="alert">${text && html`<p class="banner ${freshness.reason ? "stale" : ""}">${text}</p>`}</div>
    ${isPast && html`<p class="banner past">This is the cluster as of ${time(at)} UTC. <a href=${amended({ at: null })}>Back to now</a></p>`}`;
}
