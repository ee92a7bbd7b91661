// Forms whose fields are parameters of the address.

import { amended, go, here } from "../data/address.js";
import { iso, seconds } from "../data/times.js";
import { html, useId, useLayoutEffect, useRef } from "../ui.js";

export function Form({ label, action = "Show", clears, children }) {
  function submit(event) {
    event.preventDefault();
    const read = ({ name, type, value }) => [
      name,
      type === "datetime-local" && value ? iso(seconds(`${value}Z`)) : value,
    ];
    const fields = [...event.target.elements].filter((one) => one.name).map(read);
    go(amended({ ...clears, ...Object.fromEntries(fields) }));
  }
  return html`<form class="fields" aria-label=${label} onSubmit=${submit}>
    ${children}<button>${action}</button>
  </form>`;
}

// It is set only when the address changes, so that a live update leaves what is being typed alone.
function useValue(value) {
  const field = useRef();
  useLayoutEffect(() => {
    field.current.value = value;
  }, [value]);
  return field;
}

export function Field({ label, name, suggestions, value = here()[name] ?? "", ...attributes }) {
  const id = useId();
  const options = suggestions?.map((one) => html`<option value=${one} />`);
  return html`<label>${label}
    <input ref=${useValue(value)} name=${name} list=${suggestions && id} autocomplete="off"
      autocapitalize="off" ...${attributes} />
    ${options && html`<datalist id=${id}>${options}</datalist>`}
  </label>`;
}

export function TimeField({ label, name }) {
  const at = seconds(here()[name]);
  return html`<${Field} label=${label} name=${name} type="datetime-local" step="1"
    max="9999-12-31T23:59:59" value=${Number.isNaN(at) ? "" : iso(at).slice(0, 19)} />`;
}

export function AsOf() {
  return html`<${Form} label="Moment" action="Go"><${TimeField} label="As of (UTC)"
    name="at" /><//>`;
}

// `options` are [value, label].
export function Select({ label, name, options, value }) {
  const option = ([one, text = one]) => html`<option value=${one}>${text}</option>`;
  return html`<label>${label}
    <select ref=${useValue(value)} name=${name}>${options.map(option)}</select>
  </label>`;
}

export const JOB_FILTERS = ["job", "account", "user", "partition", "qos", "hosts"];
const LABELS = {
  job: "Job",
  account: "Account",
  user: "User",
  partition: "Partition",
  qos: "QOS",
};

export function Filters({ names }) {
  return names.map((name) =>
    name === "hosts"
      ? html`<${Field} label="Workers" name="hosts" placeholder="gpu[01-04]" />`
      : html`<${Field} label=${LABELS[name]} name=${name} />`,
  );
}

export function filtersIn(address, names) {
  return Object.fromEntries(
    names.filter((name) => address[name]).map((name) => [name, address[name]]),
  );
}
