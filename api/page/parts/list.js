// A list that can be filtered, sorted and read to its end. Its settings are in the address.
//
// A column is {title, value, text, cell, kind}. It sorts by `value(row)`. The filter searches
// `text(value, row)`, which is also what is shown unless there is a `cell(value, row)`.

import { adjust, here } from "../data/address.js";
import { byName, bySize, count } from "../data/amounts.js";
import { html, useMemo } from "../ui.js";
import { Download } from "./basics.js";

const LONG = 28; // Characters. Such a name may break, or it would push other columns out of sight.

const isMissing = (value) => value === null || value === undefined || value === "";

function textOf(column, row) {
  const value = column.value(row);
  return isMissing(value) ? "" : (column.text?.(value, row) ?? String(value));
}

function cellOf(column, row) {
  const value = column.value(row);
  const content = isMissing(value) ? "-" : (column.cell?.(value, row) ?? textOf(column, row));
  const kind = column.kind ?? (textOf(column, row).length > LONG ? "long" : "");
  return html`<td class="${kind} ${content === "-" ? "missing" : ""}"
    data-title=${column.title}>${content}</td>`;
}

function filtered(rows, columns, filter) {
  const words = filter.toLowerCase().split(/\s+/).filter(Boolean);
  if (!words.length) return rows;
  return rows.filter((row) => {
    const text = columns
      .map((column) => textOf(column, row))
      .join(" ")
      .toLowerCase();
    return words.every((word) => text.includes(word));
  });
}

// Rows with no value come last either way.
function sorted(rows, columns, sort) {
  const column = columns.find(({ title }) => title === sort.replace(/^-/, ""));
  if (!column) return rows;
  const compare = column.kind === "number" || column.kind === "time" ? bySize : byName;
  const sign = sort.startsWith("-") ? -1 : 1;
  return rows
    .map((row) => [column.value(row), row])
    .sort(([a], [b]) =>
      isMissing(a) || isMissing(b) ? isMissing(a) - isMissing(b) : sign * compare(a, b),
    )
    .map(([, row]) => row);
}

// `name` is a plural noun, and tells this list's settings from those of others in the view.
// `csv` is [path, parameters]. `marked` and `opensAt` test a row.
export function List({
  name,
  rows,
  columns,
  rowKey,
  none,
  order = "",
  size = 50,
  csv,
  marked,
  opensAt,
}) {
  const [address, id] = [here(), name.replaceAll(" ", "-")];
  const [filter, sort] = [address[`${id}.filter`] ?? "", address[`${id}.sort`] ?? order];
  const set = (setting, value) => adjust({ [`${id}.page`]: null, [`${id}.${setting}`]: value });
  const shown = useMemo(
    () => sorted(filtered(rows, columns, filter), columns, sort),
    [rows, filter, sort],
  );
  if (!rows.length && !filter) return html`<p class="quiet">${none ?? `No ${name}.`}</p>`;

  const pages = Math.max(1, Math.ceil(shown.length / size));
  const usual = opensAt ? 1 + Math.floor(shown.findIndex(opensAt) / size) : 1;
  const page = Math.max(1, Math.min(pages, Number.parseInt(address[`${id}.page`], 10) || usual));
  const first = (page - 1) * size;
  const turn = (text, target) =>
    html`<button type="button" aria-disabled=${target === page}
      onClick=${() => set("page", target)}>
      ${text}</button>`;

  function heading({ title, kind }) {
    const directions = { [title]: "ascending", [`-${title}`]: "descending" };
    const turns =
      kind === "number" || kind === "time" ? [`-${title}`, title] : [title, `-${title}`];
    const next = turns[Number(sort === turns[0])];
    return html`<th key=${title} scope="col" class=${kind} aria-sort=${directions[sort]}>
      <button type="button" onClick=${() => set("sort", next)}>${title}</button></th>`;
  }

  const line = (row, index) =>
    html`<tr key=${rowKey ? JSON.stringify(rowKey(row)) : index}
      class=${marked?.(row) ? "marked" : null}>
      ${columns.map((column) => cellOf(column, row))}
    </tr>`;

  const range =
    pages > 1 ? `${count(first + 1)} to ${count(Math.min(first + size, shown.length))} of ` : "";
  const among = filter ? `, filtered from ${count(rows.length)}` : "";
  return html`<div class="list">
    <div class="tools">
      <span class="quiet tally">${range}${count(shown.length, "row")}${among}</span>
      <input type="search" placeholder="Filter" aria-label="Filter ${name}" value=${filter}
        onInput=${({ target }) => set("filter", target.value)} />
      ${
        pages > 1 &&
        html`<span class="pages" role="group" aria-label="Pages of ${name}">
          ${turn("First", 1)}${turn("Previous", Math.max(1, page - 1))}
          ${turn("Next", Math.min(pages, page + 1))}${turn("Last", pages)}
        </span>`
      }
      ${
        csv &&
        html`<${Download} path=${csv[0]} parameters=${{ ...csv[1], format: "csv" }}
          name="${id}.csv">${filter ? "CSV, unfiltered" : "CSV"}<//>`
      }
    </div>
    <div class="rows" role="region" aria-label=${name} tabindex="0">
      <table>
        <thead><tr>${columns.map(heading)}</tr></thead>
        <tbody>${shown.slice(first, first + size).map(line)}</tbody>
      </table>
    </div>
  </div>`;
}
