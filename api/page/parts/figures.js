// The chart of a worker's figures: the ledger's, the scheduler's, and their difference.
//
// A row of /v1/figures gives the least and the greatest figure in a part of the period, so each
// series is drawn as the outline of those. It breaks before each row that is `after_gap`. Freezes
// come from the worker's statuses, so one shows although no report was made in it.

import { amount, count, signed } from "../data/amounts.js";
import { iso, seconds, time } from "../data/times.js";
import { html } from "../ui.js";
import { Legend } from "./basics.js";
import { colour } from "./canvas.js";
import { BINARY_STEPS, Chart, DECIMAL_STEPS } from "./chart.js";

function stretches(rows) {
  const found = [];
  for (const row of rows) {
    if (row.after_gap || !found.length) found.push([]);
    found.at(-1).push(row);
  }
  return found;
}

// The corners of one side of the outline, from left to right.
function side({ x, y }, rows, field) {
  return rows.flatMap((row) => [row.from, row.to].map((at) => [x(at), y(field ? row[field] : 0)]));
}

function outline(ctx, upper, lower) {
  ctx.beginPath();
  for (const corner of [...upper, ...lower.toReversed()]) ctx.lineTo(...corner);
  ctx.closePath();
}

function drawSeries(pen, rows, figure, look, width) {
  const { ctx, x, y, pixel } = pen;
  Object.assign(ctx, { strokeStyle: colour(look), fillStyle: colour(look), lineJoin: "round" });
  ctx.lineWidth = width * pixel;
  for (const stretch of stretches(rows)) {
    outline(ctx, side(pen, stretch, `${figure}_max`), side(pen, stretch, `${figure}_min`));
    ctx.globalAlpha = 0.3;
    ctx.fill();
    ctx.globalAlpha = 1;
    ctx.stroke();
    // Dots show where the reports were, if there is room for them.
    const room = (x(stretch.at(-1).to) - x(stretch[0].from)) / pixel;
    if (room < 10 * (stretch.length - 1)) continue;
    for (const row of stretch) {
      ctx.beginPath();
      ctx.arc(x(row.from), y(row[`${figure}_max`]), (width / 2 + 2) * pixel, 0, 2 * Math.PI);
      ctx.fill();
    }
  }
}

function drawHeld(pen, rows) {
  pen.ctx.fillStyle = colour("held");
  for (const stretch of stretches(rows)) {
    outline(pen.ctx, side(pen, stretch, "ledger_max"), side(pen, stretch));
    pen.ctx.fill();
  }
}

function drawMarks({ ctx, x, pixel, column, top, right }, marks) {
  Object.assign(ctx, { font: `${12 * pixel}px system-ui`, textAlign: "left", textBaseline: "top" });
  let free = -Infinity;
  for (const { at, text } of marks) {
    column(at, at, "bad");
    const width = ctx.measureText(text).width + 8 * pixel;
    const left = x(at) <= right && x(at) + width > right ? x(at) - width : x(at);
    if (left < free) continue;
    ctx.fillText(text, left + 4 * pixel, top);
    free = left + width;
  }
}

function scale(resource, values, show) {
  const numbers = values.map(Number);
  const [low, high] = [Math.min(0, ...numbers), Math.max(0, ...numbers)];
  const margin = 0.15 * (high - low) || 1;
  const whole = numbers.every(Number.isInteger);
  return {
    low: low && low - margin,
    high: high + margin,
    steps: resource === "mem" ? BINARY_STEPS : DECIMAL_STEPS.filter((step) => !whole || step >= 1),
    tick: (value) => show(resource, value),
  };
}

// `marks` are {at, text}. `end` is where a status or an episode that still lasts is drawn to.
export function FigureChart({
  resource,
  reports,
  held,
  statuses,
  episodes,
  marks,
  range,
  end,
  start,
}) {
  const span = (from, to) => [seconds(from), to ? seconds(to) : Math.max(end, seconds(from))];
  const shade = ({ column }) => {
    for (const { started_at, ended_at, frozen, status } of statuses)
      if (status !== "OK")
        column(...span(started_at, ended_at), frozen ? "frozen-shade" : "closed-shade");
  };
  const values = (rows, ...figures) =>
    rows.flatMap((row) => figures.flatMap((one) => [row[`${one}_min`], row[`${one}_max`]]));

  const levels = {
    title: resource,
    height: 220,
    ...scale(
      resource,
      [...values(reports, "ledger", "reported"), ...values(held, "ledger")],
      amount,
    ),
    draw(pen) {
      shade(pen);
      drawHeld(pen, held);
      drawSeries(pen, reports, "ledger", "ledger", 4);
      drawSeries(pen, reports, "reported", "scheduler", 1.25);
      drawMarks(pen, marks);
    },
  };
  const differences = {
    title: "Difference: the scheduler's figure less the ledger's",
    height: 90,
    ...scale(resource, values(reports, "difference"), signed),
    draw(pen) {
      for (const one of episodes)
        pen.column(...span(one.first_seen, one.resolved_at), "drift-shade");
      drawSeries(pen, reports, "difference", "drift", 1.5);
    },
  };

  const reported = stretches(reports).map((rows) => [rows[0].from, rows.at(-1).to]);
  const isUnreported = (row) => !reported.some(([from, to]) => from <= row.to && row.from <= to);
  const stops = [...reports, ...held.filter(isUnreported)].sort((a, b) => a.from - b.from);

  function readout(index) {
    const row = stops[index];
    const between = (one, figure, show) =>
      [...new Set(values([one], figure).map((value) => show(resource, value)))].join(" to ");
    const [first, last] = [time(iso(row.from)), time(iso(row.to))];
    const until = last.startsWith(first.slice(0, 10)) ? last.slice(11) : last;
    const when = ["Time (UTC)", first === last ? first : `${first} to ${until}`];
    if (!row.reports)
      return [when, ["Held by jobs", between(row, "ledger", amount)], ["Scheduler", "no report"]];
    return [
      when,
      ["Ledger", between(row, "ledger", amount) + (row.frozen ? ", frozen" : "")],
      ["Scheduler", between(row, "reported", amount)],
      ["Difference", between(row, "difference", signed)],
      ...(row.reports > 1 ? [["Reports", count(row.reports)]] : []),
    ];
  }

  const legend = [
    reports.length && ["ledger", "Ledger, at each report"],
    reports.length && ["scheduler", "Scheduler"],
    held.length && ["held", "Held by jobs, as billed"],
    ["frozen-shade", "Frozen"],
    ["closed-shade", "Closed"],
    reports.length && ["drift-shade", "Episode"],
  ];
  return html`
    <${Chart} label="Figures of ${resource}" range=${range} start=${start} readout=${readout}
      panels=${reports.length ? [levels, differences] : [levels]}
        stops=${stops.map((row) => row.from)} />
    <${Legend} entries=${legend.filter(Boolean)} />`;
}
