// The public table API, with the token if one was asked for.

export class NeedsToken extends Error {}

async function request(path, parameters, signal) {
  const token = sessionStorage.getItem("token");
  const headers = token ? { Authorization: `Bearer ${token}` } : {};
  let response;
  try {
    response = await fetch(`v1/${path}?${new URLSearchParams(parameters)}`, { headers, signal });
  } catch {
    throw new Error("the service does not answer");
  }
  if (response.status === 401) throw new NeedsToken();
  if (!response.ok) throw new Error((await response.json()).detail);
  return response;
}

// Calls `changed` with the rows that changed and the keys that went, starting with all the rows.
export async function follow(table, where, signal, changed) {
  const response = await request(`follow/${table}`, where, signal);
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "",
    rows = [],
    deleted = [];
  for (;;) {
    const { value, done } = await reader.read();
    if (done) throw new Error("the service has stopped");
    const messages = (rest + value).split("\n\n");
    rest = messages.pop();
    for (const message of messages) {
      const [, kind, text] = message.match(/^event: (\w+)\ndata: (.*)$/s) ?? [];
      if (kind === "row") rows.push(JSON.parse(text));
      if (kind === "deleted") deleted.push(JSON.parse(text));
      if (kind === "waiting") changed([], [], JSON.parse(text));
      if (kind === "position") changed(rows.splice(0), deleted.splice(0));
    }
  }
}

// The key columns of each table.
export async function catalog(signal) {
  const { tables } = await (await request("tables", {}, signal)).json();
  return Object.fromEntries(tables.map(({ name, key }) => [name, key]));
}
