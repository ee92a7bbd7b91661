// Requests to the API. Both the tabs and the feed make them.

const API = new URL("../../v1/", import.meta.url);

// The tables that the feed follows, with their queries.
export const FOLLOWED = {
  pools: "pools",
  drift: "drift",
  findings: "findings",
  resolved_findings: "resolved_findings",
  removed: "removed",
  withheld: "withheld?ongoing=true",
};

class Refusal extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

// A parameter with a list is repeated, and one with no value is left out.
export function query(parameters) {
  const pairs = Object.entries(parameters).flatMap(([name, values]) =>
    [values].flat().map((value) => [name, value]),
  );
  return new URLSearchParams(pairs.filter(([, value]) => value !== undefined && value !== null));
}

export async function request(path, parameters, token, signal) {
  // A header holds bytes, and fetch throws on any character above 255.
  const bytes = String.fromCharCode(...new TextEncoder().encode(token ?? ""));
  const headers = token ? { Authorization: `Bearer ${bytes}` } : {};
  const url = new URL(`${path}?${query(parameters)}`, API);
  const response = await fetch(url, { headers, signal, cache: "no-store" }).catch(() => {
    throw new Error("the service does not answer");
  });
  if (response.ok) return response;
  const problem = await response.json().catch(() => null); // A proxy's error is not JSON.
  throw new Refusal(response.status, problem?.detail ?? `a proxy answered ${response.status}`);
}

// A number that a double might round is kept as its decimal text.
export function parse(text) {
  if (!/[\d.]{16}/.test(text)) return JSON.parse(text);
  return JSON.parse(text, (_, value, context) =>
    typeof value === "number" && /^-?[\d.]{16,}$/.test(context?.source) ? context.source : value,
  );
}

export function sleep(seconds) {
  return new Promise((resolve) => setTimeout(resolve, seconds * 1000));
}
