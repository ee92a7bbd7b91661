// What is wrong besides drift.

import { useTable } from "../data/answers.js";
import { Answered, Heading, Section } from "../parts/basics.js";
import { FindingList } from "../parts/findings.js";
import { AsOf } from "../parts/form.js";
import { html } from "../ui.js";

export function Findings({ address: { at } }) {
  const [open, resolved] = [useTable("findings"), useTable("resolved_findings", at ? null : {})];
  return html`
    <${Heading} title="Findings"><${AsOf} /><//>
    <${Section} title="Open">
      <${Answered} answer=${open}>${(rows) => html`<${FindingList} rows=${rows} csv=${["tables/findings", { at }]} />`}<//>
    <//>
    ${
      !at &&
      html`<${Section} title="Resolved lately">
        <${Answered} answer=${resolved}>${(rows) =>
          html`<${FindingList} resolved rows=${rows} csv=${["tables/resolved_findings"]} />`}<//>
      <//>`
    }`;
}
