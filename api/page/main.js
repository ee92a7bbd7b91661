// The frame around every view, and which view an address names.

import { go, isReturning, to, useAddress } from "./data/address.js";
import { useLive } from "./data/live.js";
import { isTime } from "./data/times.js";
import { Heading } from "./parts/basics.js";
import { Freshness, Warnings } from "./parts/freshness.js";
import { TokenForm } from "./parts/token.js";
import { html, render, useErrorBoundary, useLayoutEffect, useRef } from "./ui.js";
import { Accounts } from "./views/accounts.js";
import { Changes } from "./views/changes.js";
import { Counters } from "./views/counters.js";
import { Efficiency } from "./views/efficiency.js";
import { Episodes } from "./views/episodes.js";
import { Find } from "./views/find.js";
import { Findings } from "./views/findings.js";
import { Fit } from "./views/fit.js";
import { Jobs } from "./views/jobs.js";
import { Overview } from "./views/overview.js";
import { Partitions } from "./views/partitions.js";
import { Usage } from "./views/usage.js";
import { Utilization } from "./views/utilization.js";
import { Worker } from "./views/worker.js";
import { Workers } from "./views/workers.js";

// Each is [its name in an address, its label, the view].
const MENU = [
  [
    ["", "Overview", Overview],
    ["episodes", "Episodes", Episodes],
    ["findings", "Findings", Findings],
  ],
  [
    ["workers", "Workers", Workers],
    ["jobs", "Jobs", Jobs],
    ["partitions", "Partitions", Partitions],
    ["accounts", "Accounts", Accounts],
    ["counters", "Counters", Counters],
    ["fit", "Fit", Fit],
  ],
  [
    ["usage", "Usage", Usage],
    ["utilization", "Utilization", Utilization],
    ["efficiency", "Efficiency", Efficiency],
    ["changes", "Changes", Changes],
  ],
];

function Problem({ title, children }) {
  return html`<${Heading} title=${title} /><p>${children} <a href="#/">Go to the overview</a></p>`;
}

function viewOf({ view, worker }) {
  if (view === "find") return Find;
  if (!view && worker) return Worker;
  return MENU.flat().find(([name]) => name === view)?.[2];
}

function Content({ address }) {
  const [error] = useErrorBoundary(reportError);
  const View = viewOf(address);
  const badTime = ["at", "since", "until"].find((name) => address[name] && !isTime(address[name]));
  if (error) return html`<${Problem} title="The page failed">${String(error)}.<//>`;
  if (!View) return html`<${Problem} title="No such view">The address names no view.<//>`;
  if (badTime)
    return html`<${Problem} title="No such time">
      Write "${badTime}" in the address like 2026-09-15T09:00:00Z.<//>`;
  return html`<${View} address=${address} />`;
}

function Search() {
  function submit(event) {
    event.preventDefault();
    go(to("find", { name: event.target.elements.name.value.trim() }));
  }
  return html`<form role="search" onSubmit=${submit}>
    <input name="name" type="search" aria-label="Find a worker, job or account" required
      placeholder="Find a worker, job or account" autocomplete="off" autocapitalize="off" />
  </form>`;
}

function Menu({ current }) {
  const link = ([name, label, View]) =>
    html`<a href=${to(name)} aria-current=${View === current ? "page" : null}>${label}</a>`;
  const groups = MENU.map((group) => html`<div>${group.map(link)}</div>`);
  return html`<nav aria-label="Views">${groups}</nav>`;
}

function focusHeading() {
  document.querySelector("h1")?.focus({ preventScroll: true });
}

function App() {
  const address = useAddress();
  const { needsToken, clock, trouble } = useLive();
  const view = viewOf(address);
  const subject = JSON.stringify([address.view, view === Worker && address.worker]);
  const isFirst = useRef(true);
  // Another view or episode begins at its top. A changed setting leaves the reader where they are.
  useLayoutEffect(() => {
    if (!isFirst.current) focusHeading();
    if (!isReturning()) scrollTo(0, 0);
    isFirst.current = false;
  }, [subject, address.episode]);

  // A period is counted back from the newest event, so a view waits for the first heartbeat.
  const content = (clock || trouble) && html`<${Content} key=${subject} address=${address} />`;
  return html`
    <header>
      <button class="skip" onClick=${focusHeading}>Skip to the content</button>
      <div class="top">
        <a class="brand" href="#/">resledger</a>
        ${!needsToken && html`<${Search} /><${Freshness} />`}
      </div>
      ${!needsToken && html`<${Warnings} isTimeless=${view === Fit} />`}
    </header>
    <div class="frame">
      ${!needsToken && html`<${Menu} current=${view} />`}
      <main>${needsToken ? html`<${TokenForm} />` : content}</main>
    </div>`;
}

render(html`<${App} />`, document.body.appendChild(document.createElement("div")));
