// Preact, with htm in place of JSX. A value in a template only ever becomes text or an attribute.

import htm from "./vendor/htm.js";
import { h } from "./vendor/preact.js";

export { render } from "./vendor/preact.js";
export * from "./vendor/preact-hooks.js";
export const html = htm.bind(h);
