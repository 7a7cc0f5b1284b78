// Colour scales. They keep to blues and greens, which leaves the warm colours to NaN and
// infinity; those two also carry a sign, so that no meaning rests on hue alone.

import { h } from "./dom.js";
import { numbers } from "./format.js";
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

export const themeColor = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`);

const RAMPS = {
  magnitude: {
    light: ["#e9f3fb", "#b5dbe9", "#6fb2dc", "#3b7fc6", "#254f9f", "#172a63"],
    dark: ["#1d2a44", "#214274", "#2a65a8", "#3f93cc", "#7cc3e0", "#d2eef2"],
  },
  signed: {
    light: ["#3a2a9e", "#7a70d8", "#c0bdf1", "#f5f6f8", "#b5dfc4", "#4ba87e", "#0a5f45"],
    dark: ["#c9c0ff", "#8378ee", "#453e96", "#1b202b", "#1f5c43", "#3aa877", "#b0efc6"],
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
  const ends = typeof low === "string" ? [low, high] : numbers([low, high]);
  return h(
    "div.legend",
    {},
    h("span", {}, label),
    h("span.mono", {}, ends[0]),
    h("span.ramp", { style: { background: `linear-gradient(to right, ${stopsOf(kind)})` } }),
    h("span.mono", {}, ends[1]),
    h("span.swatch.nan", {}, "×"),
    "NaN",
    h("span.swatch.inf", {}, "∞"),
    "infinite",
  );
}
