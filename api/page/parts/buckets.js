// A chart of stacked bars, with one for each hour, day or month.

import { here } from "../data/address.js";
import { getRows } from "../data/answers.js";
import { live } from "../data/live.js";
import { seconds } from "../data/times.js";
import { html } from "../ui.js";
import { Legend } from "./basics.js";
import { colour } from "./canvas.js";
import { Chart, DECIMAL_STEPS } from "./chart.js";
import { Select } from "./form.js";

const BUCKETS = new Map([
  ["hour", 16], // How much of a time's text names it.
  ["day", 10],
  ["month", 7],
]);

export function BucketSelect() {
  const options = [["", "automatic"], ...[...BUCKETS.keys()].map((one) => [one])];
  return html`<${Select} label="A bar for each" name="bucket" options=${options}
    value=${here().bucket ?? ""} />`;
}

// Unless a bucket is given, it is chosen by how many days have data.
export async function getBuckets(path, parameters, chosen, signal) {
  const ask = async (bucket) => ({
    bucket,
    rows: await getRows(path, { ...parameters, bucket }, signal),
  });
  if (chosen) return ask(chosen);
  const daily = await ask("day");
  const times = daily.rows.map((row) => seconds(row.bucket));
  const days = times.length ? (times.at(-1) - times[0]) / 86400 : 3;
  return days < 3 ? ask("hour") : days > 150 ? ask("month") : daily;
}

function endOf(start, bucket) {
  const date = new Date(start);
  if (bucket === "month") return date.setUTCMonth(date.getUTCMonth() + 1) / 1000;
  return seconds(start) + (bucket === "day" ? 86400 : 3600);
}

// `starts` are the buckets' times, in order. A layer is {name, look, value(start), text(start)}.
export function StackedBars({ title, period, bucket, starts, layers, tick, high }) {
  if (!starts.length) return null;
  const total = (start) => layers.reduce((sum, layer) => sum + layer.value(start), 0);

  // A bar covers only the part of its bucket that was counted.
  const [first, last] = [seconds(period.since) || 0, seconds(period.until ?? live.newest)];
  function span(start) {
    const [from, end] = [Math.max(first, seconds(start)), endOf(start, bucket)];
    return [from, last > from ? Math.min(last, end) : end];
  }

  function draw({ ctx, x, y, pixel }) {
    const fills = layers.map((layer) => colour(layer.look));
    for (const start of starts) {
      const [left, right] = span(start).map(x);
      const gap = right - left > 5 * pixel ? pixel : 0;
      let base = 0;
      for (const [place, layer] of layers.entries()) {
        const top = base + layer.value(start);
        ctx.fillStyle = fills[place];
        ctx.fillRect(left + gap, y(top), right - left - 2 * gap, y(base) - y(top));
        base = top;
      }
    }
  }

  const most = high ?? 1.05 * starts.reduce((most, start) => Math.max(most, total(start)), 1e-4);
  const panel = { title, height: 220, low: 0, high: most, steps: DECIMAL_STEPS, tick, draw };
  const readout = (index) => [
    [
      `${bucket[0].toUpperCase()}${bucket.slice(1)} (UTC)`,
      starts[index].slice(0, BUCKETS.get(bucket)).replace("T", " "),
    ],
    ...layers.map((layer) => [layer.name, layer.text(starts[index])]),
  ];
  return html`<div class="card">
    <${Chart} label=${title} panels=${[panel]} readout=${readout}
      range=${[span(starts[0])[0], span(starts.at(-1))[1]]}
      stops=${starts.map(span).map(([from, to]) => (from + to) / 2)} />
    <${Legend} entries=${layers.map((layer) => [layer.look, layer.name])} />
  </div>`;
}
