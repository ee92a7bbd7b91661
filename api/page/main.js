// Shows the view that the address names, and keeps its tables up to date.

import { catalog, follow, NeedsToken } from "./api.js";
import { overview } from "./overview.js";
import { worker } from "./worker.js";

const [main, summary, trouble, form] = ["main", "#summary", "#trouble", "#token"].map((one) =>
  document.querySelector(one),
);
let leaving;

function warn(text) {
  Object.assign(trouble, {
    hidden: !text,
    textContent: text && `Not up to date: ${text}. Trying again.`,
  });
}

async function show() {
  leaving?.abort();
  leaving = new AbortController();
  const { signal } = leaving;
  const view = Object.fromEntries(new URLSearchParams(location.hash.split("?")[1]));
  try {
    const keys = await catalog(signal);
    const { tables, where, draw } = (view.worker ? worker : overview)(main, view);
    const held = new Map();
    const keep = (name) => (rows, deleted, waiting) => {
      warn(waiting);
      if (waiting || (held.has(name) && !rows.length && !deleted.length)) return;
      const table = held.get(name) ?? held.set(name, new Map()).get(name);
      for (const row of rows)
        table.set(JSON.stringify(keys[name].map((column) => row[column])), row);
      for (const key of deleted) table.delete(JSON.stringify(key));
      if (held.size < tables.length) return;
      summary.textContent = draw(
        Object.fromEntries([...held].map(([name, table]) => [name, [...table.values()]])),
      );
    };
    await Promise.all(tables.map((name) => follow(name, where, signal, keep(name))));
  } catch (error) {
    if (signal.aborted) return;
    leaving.abort();
    form.hidden = !(error instanceof NeedsToken);
    if (form.hidden) {
      warn(error.message);
      setTimeout(show, 2000);
    }
  }
}

form.addEventListener("submit", (event) => {
  event.preventDefault();
  sessionStorage.setItem("token", form.querySelector("input").value.trim());
  form.reset();
  form.hidden = true;
  show();
});
addEventListener("hashchange", show);
// A browser allows one server only six connections, so a hidden tab gives its own up.
document.addEventListener("visibilitychange", () => (document.hidden ? leaving.abort() : show()));
show();
