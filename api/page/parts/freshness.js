// How fresh the figures are. It stays at the top of the window, whatever is scrolled.

import { amended, here } from "../data/address.js";
import { count } from "../data/amounts.js";
import { useLive } from "../data/live.js";
import { duration, seconds, time } from "../data/times.js";
import { html, useEffect, useState } from "../ui.js";

const QUIET_SECONDS = 75; // A bridge polls every 30 s, so it has missed two.
const AHEAD_SECONDS = 60; // Clocks may differ by so much.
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
  const when = age < -AHEAD_SECONDS ? `${duration(-age)} ahead` : `${duration(age)} ago`;
  const waiting = clock && !reason ? "No events yet" : "Connecting";
  const text = newest ? `Newest event ${when}` : waiting;
  const isFresh = newest && -AHEAD_SECONDS <= age && age <= QUIET_SECONDS;
  const tone = reason ? "bad" : isFresh ? "good" : "warn";
  return html`<span class="freshness ${tone}" title=${time(newest)}>${text}</span>`;
}

// No sentence counts the seconds, or a screen reader would never stop.
function warning({ clock, newest, reason, age }) {
  const last = newest ? `The newest event is dated ${time(newest)} UTC.` : "";
  if (reason) return `Not up to date: ${reason.replace(/\.$/, "")}. ${last}`;
  if (age > QUIET_SECONDS) return `${last} If the cluster is running, check its bridge.`;
  if (age < -AHEAD_SECONDS) return `${last} That is in the future: check the clock of its source.`;
  if (!clock?.silent_workers) return null;
  const partitions = Object.keys(clock.silent_partitions).join(", ");
  const silent = count(clock.silent_workers, "worker");
  const among = partitions && `, among them all of the partition ${partitions}`;
  return `Nothing has come for over 5 minutes from ${silent}${among}.`;
}

export function Warnings({ isTimeless }) {
  const freshness = useFreshness();
  const { at } = here();
  const isPast = at && !isTimeless;
  const text = isPast && !freshness.reason ? null : warning(freshness);
  const past = html`<p class="banner past">This is the cluster as of ${time(at)} UTC.${" "}
    <a href=${amended({ at: null })}>Back to now</a></p>`;
  return html`
    <div role="alert">
      ${text && html`<p class="banner ${freshness.reason ? "stale" : ""}">${text}</p>`}
    </div>
    ${isPast && past}`;
}
