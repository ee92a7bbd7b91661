// The small pieces that views are made of.

import { amended, to } from "../data/address.js";
import { amount, count, figure, percent } from "../data/amounts.js";
import { download } from "../data/answers.js";
import { html, useLayoutEffect, useState } from "../ui.js";

export function Heading({ title, children }) {
  useLayoutEffect(() => {
    document.title = `${title} · resledger`;
  }, [title]);
  return html`<div class="heading"><h1 tabindex="-1">${title}</h1>${children}</div>`;
}

export function Section({ title, when = true, children }) {
  return when ? html`<section><h2>${title}</h2>${children}</section>` : null;
}

// Calls its child with the answer's data. `keeps` shows the previous data while new data loads.
export function Answered({ answer, keeps, children }) {
  const data = answer.data ?? (keeps ? answer.previous : undefined);
  const problem = answer.error && `${data ? "Not up to date" : "No answer"}: ${answer.error}.`;
  return html`<div aria-busy=${!answer.data && !problem}>
    ${problem && html`<p class="notice" role="status">${problem}</p>`}
    ${data ? children(data) : !problem && html`<p class="quiet">Loading…</p>`}
  </div>`;
}

export function Badge({ tone = "", children }) {
  return html`<span class="badge ${tone}">${children}</span>`;
}

export function StatusBadge({ status }) {
  const tones = { OK: "good", RECONCILING: "warn", UNAVAIL: "warn" };
  return html`<${Badge} tone=${tones[status]}>${status}<//>`;
}

// Links that each set the address's parameter `name` to one of the options.
export function Choices({ label, name, options, current, clears }) {
  if (options.length < 2) return null;
  const link = (value) =>
    html`<a key=${value} href=${amended({ ...clears, [name]: value })}
      aria-current=${value === current}>${value}</a>`;
  return html`<div class="choices" role="group" aria-label=${label}>${options.map(link)}</div>`;
}

export function ResourceChoices({ resources, current }) {
  return html`<${Choices} label="Resource" name="resource" options=${resources}
    current=${current} />`;
}

export function Bar({ share, tone = "" }) {
  const width = percent(Math.max(0, Math.min(1, share)));
  return html`<span class="bar ${tone}"><span style=${{ width }}></span></span>`;
}

// How much of a resource's capacity is in use.
export function Use({ row, resource }) {
  const [used, capacity] = [figure(row.in_use, resource), figure(row.capacity, resource)];
  if (!Number(capacity)) return amount(resource, used);
  return html`${amount(resource, used)} <span class="quiet">of ${amount(resource, capacity)}</span>
    <${Bar} share=${used / capacity} tone=${used / capacity > 1 ? "bad" : ""} />`;
}

export function Legend({ entries }) {
  const entry = ([look, text]) => html`<li><span class="swatch ${look}"></span>${text}</li>`;
  return html`<ul class="legend" aria-label="Legend">${entries.map(entry)}</ul>`;
}

export function Download({ path, parameters, name, children }) {
  const [state, setState] = useState({});
  async function save() {
    if (state.busy) return;
    setState({ busy: true });
    const error = await download(path, parameters, name).catch(({ message }) => message);
    setState({ error });
  }
  return html`<button type="button" aria-disabled=${state.busy} onClick=${save}>${children}</button>
    ${state.error && html`<span class="notice" role="alert">Not saved: ${state.error}.</span>`}`;
}

export function workerLink(worker) {
  return html`<a href=${to("", { worker })}>${worker}</a>`;
}

// To the jobs that have this job id, account, user, partition or QOS.
export function jobsLink(label, name) {
  return html`<a href=${to("jobs", { [label]: name })}>${name}</a>`;
}

// The first few parts, and the rest on request, so that no row fills the window.
export function Several({ parts, few = 3, joint = "," }) {
  const [isOpen, open] = useState(false);
  const shown = (isOpen ? parts : parts.slice(0, few)).map(
    (part, index, { length }) =>
      html`<span class="part">${part}${index + 1 < length && joint}</span>${" "}`,
  );
  const toggle = html`<button type="button" class="more" aria-expanded=${isOpen}
    onClick=${() => open(!isOpen)}>${isOpen ? "fewer" : `and ${count(parts.length - few)} more`}</button>`;
  return [shown, parts.length > few && toggle];
}
