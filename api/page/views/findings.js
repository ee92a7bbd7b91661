// What is wrong besides drift.

import { useTable } from "../data/answers.js";
import { Answered, Heading, Section } from "../parts/basics.js";
import { FindingList } from "../parts/findings.js";
import { AsOf } from "../parts/form.js";
import { html } from "../ui.js";

export function Findings({ address: { at } }) {
  const open = useTable("findings");
  const resolved = useTable("resolved_findings", at ? null : {});
  const showOpen = (rows) =>
    html`<${FindingList} rows=${rows} csv=${["tables/findings", { at }]} />`;
  const showResolved = (rows) =>
    html`<${FindingList} resolved rows=${rows} csv=${["tables/resolved_findings"]} />`;
  return html`
    <${Heading} title="Findings"><${AsOf} /><//>
    <${Section} title="Open"><${Answered} answer=${open}>${showOpen}<//><//>
    <${Section} title="Resolved lately" when=${!at}>
      <${Answered} answer=${resolved}>${showResolved}<//>
    <//>`;
}
