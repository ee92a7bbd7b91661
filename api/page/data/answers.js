// Asking the API, and asking again while the log moves on.

import { useEffect, useState } from "../ui.js";
import { here } from "./address.js";
import { FOLLOWED, parse, request, sleep } from "./http.js";
import { live, untilReleased, useLive } from "./live.js";

const PAGE = 10_000; // The most rows that a table gives at a time.
const ALL = 10_000_000; // A question gives all of its rows at once.
const RETRY_SECONDS = 2;
const LATE_SECONDS = 10;
const MOST_SECONDS = 300; // Or a connection that the network has lost would be waited on for ever.
const REST = 10; // Times as long as an answer took, so a costly question is seldom asked.

export async function get(path, parameters, signal) {
  return parse(await (await request(path, parameters, live.token, signal)).text());
}

export async function getRows(path, parameters, signal) {
  const limit = /^(tables\/|fit$)/.test(path) ? PAGE : ALL;
  let rows = [];
  let cursor;
  do {
    const page = await get(path, { ...parameters, limit, cursor }, signal);
    [rows, cursor] = [rows.concat(page.rows), page.next];
  } while (cursor);
  return rows;
}

// A plain link could not carry the token.
export async function download(path, parameters, name) {
  const href = URL.createObjectURL(await (await request(path, parameters, live.token)).blob());
  Object.assign(document.createElement("a"), { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

// Gives {data, error}, and both if the data could not be renewed. It starts afresh when `about`
// changes, and `previous` is then the last data until there is new. With no `every`, it asks once.
export function useAnswer(load, about, every) {
  const key = JSON.stringify(about);
  const [answer, setAnswer] = useState({});
  useEffect(() => {
    const leaving = new AbortController();
    const show = (shown) => leaving.signal.aborted || setAnswer({ ...shown, key });
    if (load) keepAsking(load, every, leaving.signal, show);
    return () => leaving.abort();
  }, [key]);
  return answer.key === key ? answer : { previous: answer.data };
}

async function keepAsking(load, every, signal, show) {
  let data;
  while (!signal.aborted) {
    const [{ position }, began] = [live, performance.now()];
    const late = () => data && show({ data, error: "a newer answer is slow to come" });
    const timer = setTimeout(late, LATE_SECONDS * 1000);
    let error;
    try {
      data = await load(AbortSignal.any([signal, AbortSignal.timeout(MOST_SECONDS * 1000)]));
    } catch (caught) {
      error = caught;
    }
    clearTimeout(timer);
    const took = (performance.now() - began) / 1000;
    await untilReleased();
    show({ data, error: error?.message });
    const mayPass = error && ![400, 404].includes(error.status);
    if (!mayPass && !every) return;
    await sleep(mayPass ? RETRY_SECONDS : Math.max(every, REST * took));
    while (!signal.aborted && (document.hidden || (!mayPass && live.position === position)))
      await sleep(0.5);
  }
}

// A table's rows, now or at the address's moment. If `where` is null, it asks nothing.
export function useTable(name, where = {}) {
  const { at } = here();
  const { tables } = useLive();
  const isFollowed = !at && where && Object.hasOwn(FOLLOWED, name);
  const load = (signal) => getRows(`tables/${name}`, { ...where, at }, signal);
  const asked = useAnswer(where && !isFollowed && load, [name, where, at], at ? 0 : 2);
  if (!isFollowed) return asked;
  const tests = Object.entries(where);
  const matches = (row) => tests.every(([column, values]) => [values].flat().includes(row[column]));
  return { data: tests.length ? tables[name]?.filter(matches) : tables[name] };
}
