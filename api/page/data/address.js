// The address holds all that a view shows: "#/usage?by=user&last=7d". Back returns to the same
// scroll position and link, although the view's rows only arrive later.

import { useEffect, useState } from "../ui.js";
import { query } from "./http.js";

const places = new Map(); // By history entry.
const listeners = new Set();
let entry;
let returning;

export function here() {
  const [, view, search] = /^#?\/?([^?]*)\??(.*)$/s.exec(location.hash);
  const given = [...new URLSearchParams(search)].filter(([, value]) => value);
  return { ...Object.fromEntries(given), view };
}

// A link keeps the moment that the page is showing, unless it names another.
export function to(view, parameters = {}) {
  const given = Object.entries({ at: here().at, ...parameters }).filter(([, value]) => value);
  const search = String(query(Object.fromEntries(given)));
  return `#/${view}${search && `?${search}`}`;
}

export function amended(changes) {
  const { view, ...parameters } = here();
  return to(view, { ...parameters, ...changes });
}

export function go(address) {
  location.hash = address;
}

// Adds no history entry, so Back passes over each letter that was typed into a filter.
export function adjust(changes) {
  history.replaceState(history.state, "", amended(changes));
  for (const listener of listeners) listener(here());
}

export function useAddress() {
  const [address, setAddress] = useState(here);
  useEffect(() => {
    listeners.add(setAddress);
    setAddress(here());
    return () => listeners.delete(setAddress);
  }, []);
  return address;
}

export function isReturning() {
  return Boolean(returning);
}

function arrive() {
  if (!history.state) history.replaceState(Math.random(), "");
  entry = history.state;
  returning = places.get(entry);
  if (!returning) places.set(entry, { top: scrollY });
  for (const listener of listeners) listener(here());
  requestAnimationFrame(restore);
}

function restore() {
  if (!returning) return;
  const link = [...document.querySelectorAll("main a")].find((one) => one.href === returning.link);
  link?.focus({ preventScroll: true });
  scrollTo(0, returning.top);
}

function remember(changes) {
  if (!returning && entry === history.state) Object.assign(places.get(entry), changes);
}

history.scrollRestoration = "manual";
arrive();
addEventListener("hashchange", arrive);
addEventListener("scroll", () => remember({ top: scrollY }));
addEventListener("click", ({ target }) =>
  remember({ top: scrollY, link: target.closest("a")?.href }),
);
for (const input of ["wheel", "pointerdown", "keydown"])
  addEventListener(input, () => (returning = undefined), { capture: true, passive: true });
new ResizeObserver(restore).observe(document.body);
