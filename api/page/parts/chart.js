// Panels above one another on one time axis, with a readout. uPlot draws the axes and takes the
// drag that zooms. Each panel draws its own data, and so decides where a line breaks.
//
// A panel is {title, height, low, high, steps, tick(value), draw(pen)}. The cursor rests on one of
// the `stops`, which are sorted times, and `readout(index)` gives its [term, text] pairs.

import { html, useLayoutEffect, useRef, useState } from "../ui.js";
import { colour, useSurface } from "./canvas.js";
import { showPeriod } from "./period.js";

// uPlot's table of tick labels: a step in seconds, its label, and what to add at a new year or day.
const [YEAR, DAY] = ["\n{YYYY}-{MM}-{DD}", "\n{MM}-{DD}"];
const TIME_LABELS = [
  [365 * 86400, "{YYYY}", null, null, null, null, null, null, 1],
  [86400, "{MM}-{DD}", "\n{YYYY}", null, null, null, null, null, 1],
  [60, "{HH}:{mm}", YEAR, null, DAY, null, null, null, 1],
  [1, "{HH}:{mm}:{ss}", YEAR, null, DAY, null, null, null, 1],
  [0.001, "{HH}:{mm}:{ss}.{fff}", YEAR, null, DAY, null, null, null, 1],
];

function nearest(stops, at) {
  const after = stops.findIndex((stop) => stop >= at);
  if (after < 0) return stops.length - 1;
  return after > 0 && at - stops[after - 1] < stops[after] - at ? after - 1 : after;
}

export function Chart({ label, range, panels, stops, readout, start = Infinity }) {
  const [picked, pick] = useState();
  const index = nearest(stops, picked ?? start);
  const terms = index < 0 ? [] : readout(index);

  function move(event) {
    const far = Math.ceil(stops.length / 10);
    const moves = {
      ArrowLeft: -1,
      ArrowRight: 1,
      PageDown: -far,
      PageUp: far,
      Home: -Infinity,
      End: Infinity,
    };
    if (!(event.key in moves) || event.altKey || event.metaKey) return;
    event.preventDefault();
    pick(stops[Math.max(0, Math.min(stops.length - 1, index + moves[event.key]))]);
  }

  const [length, middle] = [range[1] - range[0], (range[0] + range[1]) / 2];
  const button = (text, centre, width) =>
    html`<button type="button" onClick=${() => showPeriod(centre - width / 2, centre + width / 2)}>
      ${text}</button>`;
  const plot = (panel, place) =>
    html`<${Plot} key=${place} panel=${panel} range=${range} cursor=${stops[index]} onPick=${pick}
      hasTimes=${place === panels.length - 1} />`;

  return html`<div class="chart">
    <dl class="readout">
      ${terms.map(([term, text]) => html`<div><dt>${term}</dt><dd>${text}</dd></div>`)}
    </dl>
    <div role="slider" tabindex="0" aria-label=${label} onKeyDown=${move} aria-valuemin="0"
      aria-valuemax=${Math.max(0, stops.length - 1)} aria-valuenow=${Math.max(0, index)}
      aria-valuetext=${terms.map((pair) => pair.join(" ")).join(", ")}>${panels.map(plot)}</div>
    <div class="tools">
      ${button("Earlier", middle - length / 2, length)}
      ${button("Later", middle + length / 2, length)}
      ${button("Zoom in", picked === undefined ? middle : (stops[index] ?? middle), length / 3)}
      ${button("Zoom out", middle, length * 3)}
      <span class="quiet wide-only">Drag to zoom. The arrow keys move the readout.</span>
    </div>
  </div>`;
}

function Plot(props) {
  const [box, plot, latest] = [useRef(), useRef(), useRef()];
  const { width, isDark } = useSurface(box);
  latest.current = props;
  useLayoutEffect(() => {
    if (!width) return;
    plot.current = new uPlot(options(latest, width), [[0], [0]], box.current);
    return () => plot.current.destroy();
  }, [width, isDark, props.hasTimes]);
  // The data is a dummy. Setting it has uPlot ask for the ranges and draw again.
  useLayoutEffect(() => void plot.current?.setData([[0], [0]]));
  return html`<div class="panel">
    <span class="quiet">${props.panel.title}</span>
    <div ref=${box} style=${{ height: `${heightOf(props)}px` }}></div>
  </div>`;
}

function heightOf({ panel, hasTimes }) {
  return panel.height + (hasTimes ? 44 : 8);
}

function options(latest, width) {
  const [grid, panel] = [{ stroke: colour("grid"), width: 1 }, () => latest.current.panel];
  const axis = { stroke: colour("quiet"), grid, ticks: { show: false }, font: "12px system-ui" };
  const { hasTimes } = latest.current;

  function zoom(plot) {
    const { left, width } = plot.select;
    if (width > 4) showPeriod(plot.posToVal(left, "x"), plot.posToVal(left + width, "x"));
    plot.setSelect({ width: 0, height: 0 }, false);
  }

  return {
    width,
    height: heightOf(latest.current),
    padding: [8, 28, 0, 0],
    legend: { show: false },
    cursor: { x: false, y: false, points: { show: false }, drag: { setScale: false } },
    tzDate: (at) => uPlot.tzDate(new Date(at * 1000), "Etc/UTC"),
    scales: {
      x: { range: () => latest.current.range },
      y: { range: () => [panel().low, panel().high] },
    },
    series: [{}, { paths: () => null, points: { show: false } }],
    axes: [
      { ...axis, space: 84, size: hasTimes ? 44 : 8, values: hasTimes ? TIME_LABELS : () => [] },
      {
        ...axis,
        size: 76,
        space: 28,
        incrs: () => panel().steps,
        values: (_, ticks) => ticks.map(panel().tick),
      },
    ],
    hooks: {
      ready: [(plot) => listen(plot, latest)],
      setSelect: [zoom],
      draw: [(plot) => paint(plot, latest.current)],
    },
  };
}

function listen(plot, latest) {
  const point = ({ clientX }) =>
    latest.current.onPick(plot.posToVal(clientX - plot.over.getBoundingClientRect().left, "x"));
  plot.over.addEventListener("pointermove", point);
  plot.over.addEventListener("pointerdown", point);
}

function paint(plot, { panel, cursor }) {
  const { ctx, bbox } = plot;
  const [x, y] = ["x", "y"].map((scale) => (value) => plot.valToPos(Number(value), scale, true));
  const pixel = devicePixelRatio;
  // The whole height from one time to another, and at least a hairline.
  function column(from, to, fill) {
    ctx.fillStyle = colour(fill);
    const left = Math.round(x(from));
    ctx.fillRect(left, bbox.top, Math.max(pixel, Math.round(x(to)) - left), bbox.height);
  }
  ctx.save();
  ctx.beginPath();
  ctx.rect(bbox.left, bbox.top - 4 * pixel, bbox.width + pixel, bbox.height + 8 * pixel);
  ctx.clip();
  panel.draw({ ctx, x, y, pixel, column, top: bbox.top, right: bbox.left + bbox.width });
  if (cursor !== undefined) column(cursor, cursor, "cursor");
  ctx.restore();
}

// The steps that an axis may have between its ticks.
export const BINARY_STEPS = Array.from({ length: 70 }, (_, power) => 2 ** power);
export const DECIMAL_STEPS = Array.from({ length: 30 }, (_, power) =>
  [1, 2, 5].map((digit) => Number(`${digit}e${power - 6}`)),
).flat();
