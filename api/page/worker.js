// One worker: the ledger's figure against the scheduler's, its episodes and its jobs.

import {
  amount,
  amounts,
  blamed,
  choices,
  episodeTable,
  make,
  more,
  table,
  time,
} from "./parts.js";

const JOBS_SHOWN = 200;
const seconds = (text) => Date.parse(text) / 1000;
const label = ({ resource, basis }) => (basis === "charged" ? resource : `${resource} (${basis})`);

export function worker(main, view) {
  let plot;

  function draw({ pools: [pool], history, drift, jobs }) {
    plot?.destroy();
    if (!pool) {
      main.replaceChildren(
        make("h2", {}, view.worker),
        make("p", { className: "quiet" }, "There is no such worker."),
      );
      return "";
    }
    const gauges = new Map(
      history.map(({ resource, basis }) => [
        label({ resource, basis }),
        { worker: view.worker, resource, basis },
      ]),
    );
    const asked = [...gauges.values()].find(
      (one) => one.resource === view.resource && one.basis === (view.basis ?? one.basis),
    );
    const gauge = asked ?? drift.find((one) => !one.resolved_at) ?? drift[0] ?? history[0];
    const chart = make("div", { className: "chart" });
    const culprits = new Set(drift.flatMap(blamed));
    const listed = jobs
      .slice(0, JOBS_SHOWN)
      .map((job) => [
        culprits.has(job.job) ? make("strong", {}, job.job) : job.job,
        job.account,
        job.user,
        time(job.started_at),
        amounts(job.reserved),
        amounts(job.usage),
      ]);
    const [kind, limits] =
      pool.kind === "machine" ? ["", "Capacity"] : [` (${pool.kind})`, "Limits"];
    main.replaceChildren(
      make("h2", {}, `${pool.worker}${kind}: ${pool.status}`),
      make("p", {}, `In use: ${amounts(pool.in_use)}. ${limits}: ${amounts(pool.capacity)}.`),
      gauge
        ? choices([...gauges], label(gauge))
        : make(
            "p",
            { className: "quiet" },
            "The scheduler has not reported on this worker, so there is nothing to compare.",
          ),
      chart,
      make("h2", {}, "Episodes"),
      episodeTable(drift, "None."),
      make("h2", {}, "Jobs"),
      table(["Job", "Account", "User", "Started (UTC)", "Reserved", "Usage"], listed, "None."),
      more(jobs.length - JOBS_SHOWN),
    );
    const mine = (one) => gauge && label(one) === label(gauge);
    const points = history.filter(mine).toSorted((a, b) => seconds(a.at) - seconds(b.at));
    plot = points.length ? plotted(chart, points, drift.filter(mine)) : null;
    return "";
  }

  return { tables: ["pools", "history", "drift", "jobs"], where: { worker: view.worker }, draw };
}

function plotted(parent, points, episodes) {
  const { resource } = points[0];
  const times = points.map((point) => seconds(point.at));
  const line = (label, stroke, more) => ({
    label,
    stroke,
    width: 2,
    spanGaps: true,
    paths: uPlot.paths.stepped({ align: 1 }),
    value: (_, value) => (value === null ? "-" : amount(resource, value)),
    ...more,
  });

  function shadeFreezes(plot) {
    const { ctx, bbox } = plot;
    ctx.fillStyle = "#fdeec4";
    points.forEach((point, index) => {
      const [from, to] = [times[index], times[index + 1] ?? times[index]].map((at) =>
        Math.round(plot.valToPos(at, "x", true)),
      );
      if (point.frozen) ctx.fillRect(from, bbox.top, to - from, bbox.height);
    });
  }

  function markCulprits(plot) {
    const { ctx, bbox } = plot;
    Object.assign(ctx, {
      fillStyle: "#1c2430",
      textAlign: "left",
      textBaseline: "top",
      font: `${12 * devicePixelRatio}px system-ui`,
    });
    for (const [index, { event }] of episodes
      .filter((one) => one.event && seconds(one.event.at) >= times[0])
      .entries()) {
      const x = Math.round(plot.valToPos(seconds(event.at), "x", true));
      ctx.fillRect(x, bbox.top, devicePixelRatio, bbox.height);
      ctx.fillText(
        ` culprit: ${event.type}`,
        x,
        bbox.top + (2 + (index % 4) * 14) * devicePixelRatio,
      );
    }
  }

  const binary = Array.from({ length: 64 }, (_, power) => 2 ** power);
  const isWhole = points.every((one) => one.ledger % 1 === 0 && (one.reported ?? 0) % 1 === 0);
  const options = {
    width: parent.clientWidth,
    height: 300,
    tzDate: (at) => uPlot.tzDate(new Date(at * 1000), "Etc/UTC"),
    scales: { y: { range: (_, low, high) => [Math.min(0, low), Math.max(1, high * 1.15)] } },
    axes: [
      { space: 90 },
      {
        size: 80,
        incrs: isWhole ? binary : [0.1, 0.25, 0.5, ...binary],
        values: (_, ticks) => ticks.map((tick) => amount(resource, tick)),
      },
    ],
    series: [
      { label: "Time (UTC), shaded while frozen" },
      line("Ledger", "#1558b0"),
      line("Scheduler", "#c92a2a", { dash: [6, 4] }),
    ],
    hooks: { drawClear: [shadeFreezes], draw: [markCulprits] },
  };
  return new uPlot(
    options,
    [times, points.map((one) => one.ledger), points.map((one) => one.reported)],
    parent,
  );
}
