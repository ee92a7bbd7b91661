// What the map and the charts need in order to draw: the width, and the style sheet's colours.

import { useLayoutEffect, useState } from "../ui.js";

const dark = matchMedia("(prefers-color-scheme: dark)");

export function colour(name) {
  return getComputedStyle(document.documentElement).getPropertyValue(`--${name}`);
}

// Renders again when the element's width or the colour scheme changes.
export function useSurface(element) {
  const [width, setWidth] = useState(0);
  const [isDark, setDark] = useState(dark.matches);
  useLayoutEffect(() => {
    const measure = () => setWidth(element.current?.clientWidth ?? 0);
    const recolour = () => setDark(dark.matches);
    const observer = new ResizeObserver(() => requestAnimationFrame(measure));
    observer.observe(element.current);
    dark.addEventListener("change", recolour);
    measure();
    return () => {
      observer.disconnect();
      dark.removeEventListener("change", recolour);
    };
  }, []);
  return { width, isDark };
}
