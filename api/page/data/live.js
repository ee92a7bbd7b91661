// A tab's copy of what the feed knows.

import { useEffect, useState } from "../ui.js";
import { sleep } from "./http.js";

export const live = {
  tables: {}, // The rows of each table that is followed, in the order of their workers' names.
  clock: undefined, // The last heartbeat,
  heardAt: undefined, // and when it came, by this machine's clock.
  trouble: undefined, // Why the tables are not up to date.
  token: undefined,
  needsToken: undefined,
  get newest() {
    return this.clock?.latest_event_at;
  },
  get position() {
    return this.clock?.position;
  },
};

const source = [new URL("feed.js", import.meta.url), { type: "module" }];
const worker = new (globalThis.SharedWorker ?? Worker)(...source);
const feed = worker.port ?? worker;
const listeners = new Set();
const LONGEST_PRESS_SECONDS = 5;
let pressedAt = 0;

// A click is lost if what is under the pointer moves between the press and the release.
export async function untilReleased() {
  while (Date.now() - pressedAt < LONGEST_PRESS_SECONDS * 1000) await sleep(0.05);
}

export function useLive() {
  const [, setVersion] = useState();
  useEffect(() => {
    listeners.add(setVersion);
    setVersion({});
    return () => listeners.delete(setVersion);
  }, []);
  return live;
}

export function connect(token = sessionStorage.getItem("token")) {
  feed.postMessage({ isVisible: !document.hidden, token });
}

// Its script could not be fetched, so nothing will ever try again.
worker.onerror = () =>
  feed.onmessage({ data: { trouble: "the page did not load whole: reload it" } });

let applying = Promise.resolve();
feed.onmessage = ({ data }) => {
  applying = applying.then(untilReleased).then(() => {
    Object.assign(live, data, { tables: { ...live.tables, ...data.tables } });
    if (live.token && live.needsToken === false) sessionStorage.setItem("token", live.token);
    for (const listener of listeners) listener({});
  });
};

addEventListener("pointerdown", ({ button }) => (pressedAt = button === 2 ? 0 : Date.now()), true);
for (const end of ["pointerup", "pointercancel"])
  addEventListener(end, () => (pressedAt = 0), true);
document.addEventListener("visibilitychange", () => connect());
connect();
