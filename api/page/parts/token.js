// Asks for the API's token.

import { connect, useLive } from "../data/live.js";
import { html, useState } from "../ui.js";
import { Heading } from "./basics.js";

export function TokenForm() {
  const { token, refusals } = useLive();
  const [sentAfter, setSentAfter] = useState();
  function submit(event) {
    event.preventDefault();
    setSentAfter(refusals);
    connect(event.target.elements.token.value.trim());
  }
  const isRefused = token && sentAfter !== refusals;
  const hint = /[^ -~]/.test(token)
    ? " It has a character that is not ASCII, such as a curly quote."
    : "";
  return html`
    <${Heading} title="Sign in" />
    <form class="fields card" onSubmit=${submit}>
      <label>This service needs its token
        <input name="token" type="password" autocomplete="current-password" required />
      </label>
      <button>Open</button>
    </form>
    <div role="alert">
      ${isRefused && html`<p class="notice">That token is wrong.${hint}</p>`}
    </div>`;
}
