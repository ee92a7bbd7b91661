// The one connection that follows the log. A browser allows only six to a host, so this runs in a
// SharedWorker that serves all tabs. It keeps the tables, and tells each visible tab what changed.
// Its state is that of `live` in live.js.

import { byName } from "./amounts.js";
import { FOLLOWED, parse, request, sleep } from "./http.js";

const SILENCE_SECONDS = 8; // The service sends a heartbeat at least every 3.
const UNWATCHED_SECONDS = 30;
const RETRY_SECONDS = 2;
const TELL_SECONDS = 0.5;

const watchers = new Set();
const state = { tables: {} };
const changed = new Map(); // Tables that the tabs have not been sent yet.
let isRunning = false;
let watchedAt = 0;
let telling;

function tell(changes) {
  Object.assign(state, changes);
  telling ??= setTimeout(send, TELL_SECONDS * 1000);
}

function send() {
  clearTimeout(telling);
  telling = undefined;
  const tables = {};
  for (const [name, rows] of changed)
    tables[name] = [...rows.values()].sort((a, b) => byName(a.worker, b.worker));
  changed.clear();
  Object.assign(state.tables, tables);
  for (const port of watchers) port.postMessage({ ...state, tables });
}

function isWanted() {
  if (watchers.size) watchedAt = Date.now();
  return Date.now() - watchedAt < UNWATCHED_SECONDS * 1000;
}

async function* events(response, onBytes) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = ""; ; ) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) throw new Error("the service does not answer");
    onBytes();
    const messages = (rest + value).split("\n\n");
    rest = messages.pop();
    for (const message of messages) {
      const [, kind, text] = /^event: (\w+)\ndata: (.*)$/s.exec(message) ?? [];
      if (kind) yield [kind, parse(text)];
    }
  }
}

async function follow(signal, onBytes) {
  const catalog = await (await request("tables", {}, state.token, signal)).json();
  tell({ needsToken: false });
  const queries = new Map();
  for (const { name, key } of catalog.tables)
    if (name in FOLLOWED)
      queries.set(name, { name, key, rows: new Map(), batch: [], waiting: true });
  let query;
  for await (const [kind, data] of events(
    await request("follow", FOLLOWED, state.token, signal),
    onBytes,
  )) {
    if (!isWanted()) return;
    if (kind === "heartbeat") tell({ clock: data, heardAt: Date.now() });
    if (kind === "query") query = queries.get(data);
    if (kind === "row") query.batch.push([query.key.map((column) => data[column]), data]);
    if (kind === "deleted") query.batch.push([data]);
    if (kind === "position") apply(query);
    if (kind === "waiting") query.waiting = data;
    if (kind === "position" || kind === "waiting") {
      const reasons = [...queries.values()].map((one) => one.waiting).filter(Boolean);
      // Until each table has come, the trouble that ended the last connection stands.
      const trouble =
        reasons.find((one) => one !== true) ?? (reasons.length ? state.trouble : null);
      tell({ trouble });
    }
  }
}

function apply(query) {
  const { name, rows, batch } = query;
  if (batch.length || query.waiting) changed.set(name, rows);
  for (const [key, row] of batch.splice(0)) {
    if (row) rows.set(JSON.stringify(key), row);
    else rows.delete(JSON.stringify(key));
  }
  query.waiting = false;
}

async function run() {
  if (isRunning) return;
  isRunning = true;
  while (isWanted()) {
    const ending = new AbortController();
    let timer;
    const onBytes = () => {
      clearTimeout(timer);
      timer = setTimeout(() => ending.abort(), SILENCE_SECONDS * 1000);
    };
    onBytes();
    const error = await follow(ending.signal, onBytes).catch((caught) => caught);
    clearTimeout(timer);
    ending.abort();
    if (error?.status === 401) {
      tell({ needsToken: true, refusals: (state.refusals ?? 0) + 1 });
      break;
    }
    tell({ needsToken: false, trouble: error?.message ?? "the page was out of sight" });
    if (error) await sleep(RETRY_SECONDS);
  }
  isRunning = false;
}

function serve(port) {
  port.onmessage = ({ data: { isVisible, token } }) => {
    if (!isVisible) return watchers.delete(port);
    // A token that works is kept, so a tab that has none, or an old one, gets this one.
    if (token && !isRunning) state.token = token;
    watchers.add(port);
    port.postMessage(state);
    run();
  };
}

// In a browser with no SharedWorker, each tab runs this as a plain Worker.
if ("onconnect" in self) self.onconnect = ({ ports }) => serve(ports[0]);
else serve(self);
