// What both views are built from. Text only ever goes in as text nodes.

export function make(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

export function table(headings, rows, ifNone) {
  if (!rows.length) return make("p", { className: "quiet" }, ifNone);
  const line = (tag, cells) => make("tr", {}, ...cells.map((cell) => make(tag, {}, cell ?? "-")));
  return make("table", {}, line("th", headings), ...rows.map((row) => line("td", row)));
}

export function address(view) {
  return `#/?${new URLSearchParams(view)}`;
}

export function choices(options, current) {
  const link = ([label, view]) =>
    make("a", { href: address(view), ariaCurrent: label === current ? "true" : null }, label);
  return make("nav", {}, ...options.map(link));
}

export function amount(resource, value) {
  if (resource !== "mem" || !value) return value.toLocaleString("en", { maximumFractionDigits: 6 });
  const power = Math.max(0, Math.min(6, Math.floor(Math.log2(Math.abs(value)) / 10)));
  return `${(value / 1024 ** power).toFixed(power ? 1 : 0)} ${["B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"][power]}`;
}

export function amounts(figures) {
  return (
    Object.entries(figures)
      .map(([name, value]) => `${name} ${amount(name, value)}`)
      .join(", ") || "-"
  );
}

export function figure(figures, resource) {
  return Object.hasOwn(figures, resource) ? figures[resource] : 0;
}

export function time(text) {
  return text && `${text.slice(0, 10)} ${text.slice(11, 19)}`;
}

// As the audit orders them: open first, then by rank among those of the same resource.
export function episodeTable(episodes, ifNone, most = 50) {
  const rank = new Map();
  const largestFirst = episodes.toSorted((a, b) => Math.abs(b.peak) - Math.abs(a.peak));
  for (const alike of Map.groupBy(largestFirst, (one) => one.resource).values()) {
    for (const [place, one] of alike.entries()) {
      rank.set(one, (one.resolved_at ? 1 : 0) + place / alike.length);
    }
  }
  const rows = episodes
    .toSorted((a, b) => rank.get(a) - rank.get(b))
    .slice(0, most)
    .map((one) => [
      make(
        "a",
        { href: address({ worker: one.worker, resource: one.resource, basis: one.basis }) },
        one.worker,
      ),
      one.resource,
      (one.peak > 0 ? "+" : "") + amount(one.resource, one.peak),
      time(one.first_seen),
      time(one.resolved_at) ?? "open",
      one.cause,
      blamed(one).slice(0, 3).join(", ") + (blamed(one).length > 3 ? ", …" : "") || null,
      one.event && `${one.event.type} at ${time(one.event.at)}`,
    ]);
  const headings = [
    "Worker",
    "Resource",
    "Peak",
    "Since (UTC)",
    "Resolved",
    "Cause",
    "Job",
    "Culprit event",
  ];
  return make(
    "div",
    { className: "episodes" },
    table(headings, rows, ifNone),
    more(episodes.length - most),
  );
}

export function more(count) {
  return count > 0
    ? make("p", { className: "quiet" }, `And ${count.toLocaleString("en")} more.`)
    : "";
}

export function blamed(episode) {
  return [...new Set(episode.steps.flatMap((step) => step.jobs))];
}
