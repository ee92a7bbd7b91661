// The map of the machines, the other counters, and the open episodes.

import { address, amounts, choices, episodeTable, figure, make, more, table } from "./parts.js";

const COUNTERS_SHOWN = 100;

export function overview(main, view) {
  const cells = new Map();
  const map = make("div", { className: "map" });
  const [resources, episodes, none] = [make("div"), make("div"), make("p", { className: "quiet" })];
  const counters = make("div", { className: "counters" });
  const key = (className, label) => [make("span", { className: `cell ${className}` }), label];
  const legend = [
    ...key("", "idle"),
    ...key("full", "full"),
    ...key("frozen", "frozen"),
    ...key("drifting", "drifting"),
  ];
  main.replaceChildren(
    make("h2", {}, "Workers"),
    resources,
    map,
    none,
    make("p", { className: "legend quiet" }, ...legend),
    make("h2", {}, "Open episodes"),
    episodes,
    counters,
  );

  function draw({ pools: all, drift }) {
    const pools = all.filter((pool) => pool.kind === "machine");
    const others = all.filter((pool) => pool.kind !== "machine");
    const open = drift.filter((one) => !one.resolved_at);
    const drifting = new Set(open.map((one) => one.worker));
    const names = [...new Set(pools.flatMap((pool) => Object.keys(pool.capacity)))].sort();
    const resource = view.resource ?? (names.includes("cpu") ? "cpu" : names[0]);
    episodes.replaceChildren(
      episodeTable(open, "None is open. Drift shows only where the scheduler reports its figures."),
    );
    resources.replaceChildren(
      choices(
        names.map((name) => [name, { resource: name }]),
        resource,
      ),
    );
    counters.replaceChildren(...(others.length ? counterTable(others, drifting) : []));
    none.textContent = all.length
      ? ""
      : "No workers yet. Publish events with resledger publish, bridge or simulate.";
    if (pools.length !== cells.size || pools.some((pool) => !cells.has(pool.worker))) {
      cells.clear();
      const fragment = new DocumentFragment();
      for (const { worker } of pools.toSorted((a, b) => order(a.worker, b.worker))) {
        cells.set(worker, { link: fragment.appendChild(make("a", { href: address({ worker }) })) });
      }
      map.replaceChildren(fragment);
      map.classList.toggle("dense", pools.length > 1500);
    }
    for (const pool of pools)
      paint(cells.get(pool.worker), pool, resource, drifting.has(pool.worker));
    const frozen = pools.filter((pool) => pool.frozen).length;
    const counted = others.length ? `${others.length.toLocaleString("en")} counters, ` : "";
    return `${pools.length.toLocaleString("en")} workers, ${frozen} frozen, ${counted}${drifting.size} drifting`;
  }

  return { tables: ["pools", "drift"], where: {}, draw };
}

const order = new Intl.Collator("en", { numeric: true }).compare;

// Those that drift come first.
function counterTable(pools, drifting) {
  const rows = pools
    .toSorted(
      (a, b) => drifting.has(b.worker) - drifting.has(a.worker) || order(a.worker, b.worker),
    )
    .slice(0, COUNTERS_SHOWN)
    .map(({ worker, kind, status, in_use, capacity }) => [
      make("a", { href: address({ worker }) }, worker),
      kind,
      status + (drifting.has(worker) ? ", drifting" : ""),
      amounts(in_use),
      amounts(capacity),
    ]);
  return [
    make("h2", {}, "Counters"),
    table(["Counter", "Kind", "Status", "In use", "Limits"], rows),
    more(pools.length - COUNTERS_SHOWN),
  ];
}

function paint(cell, pool, resource, drifting) {
  if (cell.pool === pool && cell.drifting === drifting && cell.resource === resource) return;
  Object.assign(cell, { pool, drifting, resource });
  const used = figure(pool.in_use, resource);
  cell.link.className = `cell${pool.frozen ? " frozen" : ""}${drifting ? " drifting" : ""}`;
  cell.link.style.setProperty(
    "--use",
    `${used && Math.min(100, (100 * used) / figure(pool.capacity, resource))}%`,
  );
  cell.link.title = `${pool.worker}: ${pool.status}${drifting ? ", drifting" : ""}, using ${amounts(pool.in_use)}`;
}
