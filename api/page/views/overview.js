// What is wrong, what was wrong lately, and then the map.

import { to } from "../data/address.js";
import { count, resourcesOf } from "../data/amounts.js";
import { useTable } from "../data/answers.js";
import { live } from "../data/live.js";
import { Answered, Heading, ResourceChoices, Section } from "../parts/basics.js";
import * as column from "../parts/columns.js";
import { driftingWorkers, Faults, faultsOfTable } from "../parts/faults.js";
import { FindingList } from "../parts/findings.js";
import { AsOf } from "../parts/form.js";
import { List } from "../parts/list.js";
import { ClusterMap } from "../parts/map.js";
import { html, useMemo } from "../ui.js";

const SIZE = 5;
const WITHHELD = [
  column.worker,
  column.moment("Since", "first_seen"),
  column.prose("Because", "reason"),
];

export function Overview({ address: { at, resource } }) {
  const [pools, drift, findings] = [useTable("pools"), useTable("drift"), useTable("findings")];
  const resolved = useTable("resolved_findings", at ? null : {}).data ?? [];
  const withheld = useTable("withheld", { ongoing: true }).data ?? [];
  const machines = useMemo(() => pools.data?.filter((one) => one.kind === "machine"), [pools.data]);
  const drifting = useMemo(() => driftingWorkers(drift.data), [drift.data]);
  const [open, ended] = useMemo(() => {
    const faults = faultsOfTable(drift.data ?? []);
    return [false, true].map((hasEnded) =>
      faults.filter((one) => Boolean(one.resolved_at) === hasEnded),
    );
  }, [drift.data]);

  const tile = (label, number, href, tone) =>
    html`<a class="tile ${number ? tone : ""}" href=${href}>
      <b>${number === undefined ? "…" : count(number)}</b> ${label}</a>`;
  const frozen = machines?.filter((one) => one.frozen);
  const closed = machines?.filter((one) => one.status === "CLOSED");
  const workers = (filter) => to("workers", { "workers.filter": filter });
  const allOpen = to("episodes", { last: "all", "episodes.filter": "open" });

  const showOpen = () =>
    html`<${Faults} name="open episodes" rows=${open} size=${SIZE} order="-Lasted" at=${at}
      shows=${["worker", "state", "peak", "since", "lasted", "cause", "jobs"]}
      none="None is open. Drift shows only where the scheduler reports its figures." />`;
  const showFindings = (rows) =>
    html`<${FindingList} rows=${rows} size=${SIZE} none="None is open." />`;
  const showMap = () =>
    html`<${Machines} pools=${machines} drifting=${drifting} chosen=${resource} />`;

  return html`
    <${Heading} title="Overview"><${AsOf} /><//>
    <div class="tiles">
      ${tile("drifting", drift.data && drifting.size, allOpen, "bad")}
      ${tile("open findings", findings.data?.length, to("findings"), "bad")}
      ${tile("frozen", frozen?.length, workers("frozen"), "warn")}
      ${tile("closed", closed?.length, workers("closed"), "")}
      ${tile("workers", machines?.length, workers(), "")}
    </div>
    <${Section} title="Open episodes"><${Answered} answer=${drift}>${showOpen}<//><//>
    <${Section} title="Open findings"><${Answered} answer=${findings}>${showFindings}<//><//>
    <${Section} title="Workers whose reports are withheld" when=${withheld.length}>
      <${List} name="withheld reports" rows=${withheld} columns=${WITHHELD} size=${SIZE} />
    <//>
    <${Section} title="Episodes that ended lately" when=${ended.length}>
      <${Faults} name="ended episodes" rows=${ended} size=${SIZE} order="-Ended"
        shows=${["worker", "state", "peak", "resolved", "lasted", "cause", "jobs"]} />
    <//>
    <${Section} title="Findings that were resolved lately" when=${resolved.length}>
      <${FindingList} resolved rows=${resolved} size=${SIZE} />
    <//>
    <${Section} title="Map"><${Answered} answer=${pools}>${showMap}<//><//>`;
}

function Machines({ pools, drifting, chosen }) {
  const resources = useMemo(() => resourcesOf(pools, "capacity", "in_use"), [pools]);
  const resource = chosen ?? resources[0] ?? "cpu";
  if (!pools.length && live.newest)
    return html`<p class="quiet">No workers that are machines.${" "}
      <a href=${to("counters")}>See the other counters</a></p>`;
  if (!pools.length)
    return html`<p class="quiet">No workers yet. Publish events with resledger publish, bridge or
      simulate.</p>`;
  return html`<div class="card">
    <${ResourceChoices} resources=${resources} current=${resource} />
    <${ClusterMap} pools=${pools} resource=${resource} drifting=${drifting} />
  </div>`;
}
