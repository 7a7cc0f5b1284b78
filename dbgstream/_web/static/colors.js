// Colour scales. They keep to blues, purples and teals, which leaves the warm colours to NaN and
// infinity; those two also carry a sign, so that no meaning rests on hue alone.

import { h } from "./dom.js";
import { number } from "./format.js";
import { announce } from "./state.js";

const systemDark = matchMedia("(prefers-color-scheme: dark)");
const isDark = () => document.documentElement.dataset.theme === "dark";

function applyTheme() {
  document.documentElement.dataset.theme =
    localStorage.getItem("theme") ?? (systemDark.matches ? "dark" : "light");
  announce("theme");
}
systemDark.addEventListener("change", applyTheme);
applyTheme();

export function toggleTheme() {
  localStorage.setItem("theme", isDark() ? "light" : "dark");
  applyTheme();
}

export const themeColor = (name) =>
  getComputedStyle(document.documentElement).getPropertyValue(`--${name}`);

const RAMPS = {
  magnitude: {
    light: ["#e9f3fb", "#b5dbe9", "#6fb2dc", "#3b7fc6", "#254f9f", "#172a63"],
    dark: ["#1a2438", "#203f70", "#2a65a8", "#3f93cc", "#7cc3e0", "#d2eef2"],
  },
  signed: {
    light: ["#4a2a8a", "#8670bd", "#c6bce0", "#f5f6f8", "#a9d8dc", "#45a1ad", "#09606e"],
    dark: ["#d3c2ff", "#9377db", "#503f85", "#1b202b", "#1c5a66", "#2ba1b0", "#a3eef0"],
  },
};

const stopsOf = (kind) => RAMPS[kind][isDark() ? "dark" : "light"];
const channels = (hex) => [1, 3, 5].map((at) => parseInt(hex.slice(at, at + 2), 16));

/** A function from a share, 0 to 1, to [red, green, blue]. */
export function ramp(kind) {
  const stops = stopsOf(kind).map(channels);
  return (share) => {
    const at = Math.min(Math.max(share || 0, 0), 1) * (stops.length - 1);
    const below = Math.min(Math.floor(at), stops.length - 2);
    return stops[below].map((value, i) => Math.round(value + (stops[below + 1][i] - value) * (at - below)));
  };
}

export function legend(kind, label, low, high) {
  const text = (end) => h("span.mono", {}, typeof end === "string" ? end : number(end));
  return h("div.legend", {},
    h("span", {}, label), text(low),
    h("span.ramp", { style: { background: `linear-gradient(to right, ${stopsOf(kind)})` } }),
    text(high),
    h("span.swatch.nan", {}, "×"), "NaN",
    h("span.swatch.inf", {}, "∞"), "infinite");
}
