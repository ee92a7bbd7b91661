// Times are shown in UTC. The API's are RFC 3339 text, and a chart's are seconds since the epoch.

const SPANS = [
  [86400, "d"],
  [3600, "h"],
  [60, "min"],
  [1, "s"],
];

// Date.parse drops the microseconds. Text that is no time gives NaN.
export function seconds(text) {
  const [fraction] = /\.\d+/.exec(text) ?? [""];
  return Date.parse(String(text).replace(fraction, "")) / 1000 + Number(fraction);
}

export function isTime(text) {
  return /^\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d(\.\d+)?Z$/.test(text) && seconds(text) >= 0;
}

export function iso(at) {
  return new Date(Math.floor(at) * 1000).toISOString().replace(".000", "");
}

export function time(text) {
  return text && `${text.slice(0, 10)} ${text.slice(11, 19)}`;
}

// With its decimals, which can decide the order of events.
export function exactTime(text) {
  return text.replace("T", " ").replace("Z", "");
}

// In its two largest units, such as "2 h 5 min".
export function duration(length) {
  const whole = Math.max(0, Math.round(length));
  const first = SPANS.findIndex(([size]) => whole >= size);
  if (first < 0) return "0 s";
  const [[size, unit], next] = SPANS.slice(first);
  const rest = next && Math.floor((whole % size) / next[0]);
  return `${Math.floor(whole / size)} ${unit}${rest ? ` ${rest} ${next[1]}` : ""}`;
}
