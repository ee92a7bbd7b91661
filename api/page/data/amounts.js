// Amounts have six decimal places and may exceed 2^53. One is a number or, where that would lose
// digits, decimal text. Sums and differences go through BigInt, and only charts use doubles.

const UNITS = ["B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"];
const exactly = new Intl.NumberFormat("en", { maximumFractionDigits: 6 });
const toHundredths = new Intl.NumberFormat("en", {
  minimumFractionDigits: 2,
  maximumFractionDigits: 2,
});

export const byName = new Intl.Collator("en", { numeric: true }).compare;

function millionths(value) {
  const [whole, fraction = ""] = String(value).split(".");
  return BigInt(whole + fraction.padEnd(6, "0").slice(0, 6));
}

function fromMillionths(count) {
  const digits = String(count < 0n ? -count : count).padStart(7, "0");
  return `${count < 0n ? "-" : ""}${digits.slice(0, -6)}.${digits.slice(-6)}`;
}

export function minus(one, other) {
  return fromMillionths(millionths(one) - millionths(other));
}

export function excess(one, other) {
  return bySize(one, other) > 0 ? minus(one, other) : 0;
}

export function bySize(one, other) {
  return Number(one) - Number(other) || (one === other ? 0 : Number(minus(one, other)));
}

// A resource may be called "constructor".
export function figure(figures, resource) {
  return Object.hasOwn(figures, resource) ? figures[resource] : 0;
}

export function inUsualOrder(resources) {
  const place = (name) => ["mem", "cpu"].indexOf(name);
  return [...resources].sort((a, b) => place(b) - place(a) || byName(a, b));
}

// Those that any of the rows name in any of the columns.
export function resourcesOf(rows, ...columns) {
  const names = new Set();
  for (const row of rows)
    for (const column of columns) for (const name of Object.keys(row[column])) names.add(name);
  return inUsualOrder(names);
}

export function count(value, noun) {
  return exactly.format(value) + (noun ? ` ${noun}${value === 1 ? "" : "s"}` : "");
}

export function amount(resource, value) {
  const size = Math.abs(value);
  if (resource !== "mem" || !size) return exactly.format(value);
  const power = Math.max(0, Math.min(6, Math.floor(Math.log2(size) / 10)));
  return `${(value / 1024 ** power).toFixed(power ? 1 : 0)} ${UNITS[power]}`;
}

export function signed(resource, value) {
  return (value > 0 ? "+" : "") + amount(resource, value);
}

export function amounts(figures) {
  return Object.entries(figures)
    .map(([name, value]) => `${name} ${amount(name, value)}`)
    .join(", ");
}

// Text that `byName` puts in the order of the first resource's size, whatever its sign.
export function sortKey(entries) {
  return entries.map(([name, value]) => `${name} ${millionths(value)}`.replace(" -", " ")).join();
}

export function percent(share) {
  return `${(100 * share).toFixed(1)}%`;
}

export function hoursUnit(resource) {
  return resource === "cpu" ? "core-hours" : `${resource === "mem" ? "GiB" : resource}-hours`;
}

export function secondsPerUnit(resource) {
  return 3600 * (resource === "mem" ? 2 ** 30 : 1);
}

export function hours(resource, seconds) {
  const exact = millionths(seconds);
  const text = toHundredths.format(fromMillionths(exact / BigInt(secondsPerUnit(resource))));
  return text === "0.00" && exact > 0n ? "<0.01" : text;
}
