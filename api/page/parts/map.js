// The machines as a grid of cells on one canvas. All of it is one link, which leads to the cell
// under the pointer or the arrow keys. So it is one stop for the keyboard, however many there are.

import { to } from "../data/address.js";
import { amount, figure } from "../data/amounts.js";
import { html, useLayoutEffect, useRef, useState } from "../ui.js";
import { Legend } from "./basics.js";
import { colour, useSurface } from "./canvas.js";

const LOOKS = ["idle", "full", "frozen", "closed", "drift", "quiet", "text"];

// Cells are as large as their number allows. The largest have room for a name.
function layout(number, width) {
  const side = number > 4000 ? 9 : number > 1000 ? 14 : 24;
  const [across, down] = number > 60 ? [side, side] : [104, 44];
  const columns = Math.max(1, Math.floor(width / across));
  const gap = side > 9 ? 3 : 1;
  const box = (index) => [
    (index % columns) * across,
    Math.floor(index / columns) * down,
    across - gap,
    down - gap,
  ];
  return {
    across,
    down,
    columns,
    box,
    isNamed: across > down,
    height: Math.ceil(number / columns) * down,
  };
}

function paintCell(ctx, looks, [x, y, width, height], { share, used, closed, frozen, drifting }) {
  const fill = (look, alpha = 1) => {
    Object.assign(ctx, { fillStyle: looks[look], globalAlpha: alpha });
    ctx.fillRect(x, y, width, height);
    ctx.globalAlpha = 1;
  };
  const frame = (look, line) => {
    Object.assign(ctx, { strokeStyle: looks[look], lineWidth: line });
    ctx.strokeRect(x + line / 2, y + line / 2, width - line, height - line);
  };
  if (share === null) frame("quiet", 1);
  else fill("idle");
  if (share === null && used) {
    ctx.fillStyle = looks.full;
    ctx.fillRect(x + width / 2 - height / 4, y + height / 4, height / 2, height / 2);
  }
  if (share) fill("full", 0.15 + 0.85 * Math.min(1, share));
  if (closed || frozen) {
    // Opposite corners, so that neither is told by its colour alone.
    const [cornerX, cornerY, sign] = frozen ? [x, y, 1] : [x + width, y + height, -1];
    ctx.fillStyle = looks[frozen ? "frozen" : "closed"];
    ctx.beginPath();
    ctx.moveTo(cornerX, cornerY);
    ctx.lineTo(cornerX + sign * height, cornerY);
    ctx.lineTo(cornerX, cornerY + sign * height);
    ctx.fill();
  }
  if (drifting) frame("drift", height > 12 ? 3 : 2);
}

function paintName(ctx, looks, [x, y, width], name) {
  Object.assign(ctx, { fillStyle: looks.text, font: "12px system-ui", textBaseline: "top" });
  ctx.fillText(name.length > 14 ? `…${name.slice(-13)}` : name, x, y + 3, width);
}

function stateOf(pool, resource, drifting) {
  const [used, capacity] = [pool.in_use, pool.capacity].map((one) => Number(figure(one, resource)));
  return {
    share: capacity ? used / capacity : null,
    used,
    closed: pool.status === "CLOSED" || pool.status === "REMOVED",
    frozen: pool.frozen,
    drifting: drifting.has(pool.worker),
  };
}

function describe(pool, resource, drifting) {
  const [used, capacity] = [pool.in_use, pool.capacity].map((one) =>
    amount(resource, figure(one, resource)),
  );
  const state = stateOf(pool, resource, drifting);
  const use = `${resource} ${used} of ${state.share === null ? "no declared capacity" : capacity}`;
  return [
    `${pool.worker}: ${pool.status}${pool.reason ? ` (${pool.reason})` : ""}`,
    state.drifting && "drifting",
    state.share === null && !state.used ? `has no ${resource}` : use,
  ]
    .filter(Boolean)
    .join(", ");
}

export function ClusterMap({ pools, resource, drifting }) {
  const [link, canvas] = [useRef(), useRef()];
  const { width, isDark } = useSurface(link);
  const [name, choose] = useState();
  const grid = layout(pools.length, width);
  const index = Math.max(
    0,
    pools.findIndex((pool) => pool.worker === name),
  );

  useLayoutEffect(() => {
    const looks = Object.fromEntries(LOOKS.map((look) => [look, colour(look)]));
    const ratio = Math.min(2, devicePixelRatio);
    Object.assign(canvas.current, { width: width * ratio, height: grid.height * ratio });
    const ctx = canvas.current.getContext("2d");
    ctx.scale(ratio, ratio);
    for (const [place, pool] of pools.entries()) {
      const [x, y, across, down] = grid.box(place);
      const above = grid.isNamed ? 18 : 0;
      if (grid.isNamed) paintName(ctx, looks, [x, y, across], pool.worker);
      paintCell(
        ctx,
        looks,
        [x, y + above, across, down - above],
        stateOf(pool, resource, drifting),
      );
    }
  }, [pools, resource, drifting, width, isDark]);

  function point({ offsetX, offsetY }) {
    const column = Math.min(grid.columns - 1, Math.max(0, Math.floor(offsetX / grid.across)));
    const pool = pools[Math.floor(offsetY / grid.down) * grid.columns + column];
    if (pool) choose(pool.worker);
    return pool;
  }

  function move(event) {
    const { columns } = grid;
    const moves = {
      ArrowLeft: -1,
      ArrowRight: 1,
      ArrowUp: -columns,
      ArrowDown: columns,
      Home: -index,
      End: pools.length - 1 - index,
    };
    if (!(event.key in moves) || event.altKey || event.metaKey) return;
    event.preventDefault();
    choose(pools[index + moves[event.key]]?.worker ?? name);
    requestAnimationFrame(() => link.current?.lastChild.scrollIntoView({ block: "nearest" }));
  }

  const [left, top, across, down] = grid.box(index).map((length) => `${length}px`);
  const told = describe(pools[index], resource, drifting);
  const legend = [
    ["idle", "Idle"],
    ["full", "Full"],
    ["none", `Has no ${resource}`],
    ["none undeclared", "In use, capacity unknown"],
    ["closed-cell", "Closed"],
    ["frozen-cell", "Frozen"],
    ["drifting", "Drifting"],
  ];
  return html`
    <${Legend} entries=${legend} />
    <div class="map">
      <a ref=${link} href=${to("", { worker: pools[index].worker })} onKeyDown=${move}
        draggable=${false}
        onFocus=${() => choose((chosen) => chosen ?? pools[0].worker)}
        aria-label="Map, moved through by the arrow keys. ${told}">
        <canvas ref=${canvas} style=${{ height: `${grid.height}px` }} onPointerMove=${point}
          onPointerDown=${point}
            onClick=${(event) => point(event) || event.preventDefault()}></canvas>
        <span class="ring" style=${{ left, top, width: across, height: down }}></span>
      </a>
      <p class="pointed ${name ? "" : "quiet"}">
        ${name ? told : "Point at a worker, or use the arrow keys."}</p>
    </div>`;
}
