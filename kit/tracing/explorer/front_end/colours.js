// Colour scales. In both themes, zero is close to the background, and a hidden key is grey.

import { clamp, element, figures, styled } from "./elements.js";

const LOG_FLOOR = 1e-4;
const STOPS = {
  light: ["#fffdf5", "#fec98d", "#f7705c", "#b73779", "#5f187f", "#000004"],
  dark: ["#0c0b14", "#4a1079", "#a1307e", "#f1605d", "#feb078", "#fcfdbf"],
  lightSigned: ["#053061", "#4393c3", "#fafafa", "#d6604d", "#67001f"],
  darkSigned: ["#b5e2ff", "#2f7fc1", "#141414", "#d1543c", "#ffd2b0"],
};

const channels = (hex) => [1, 3, 5].map((at) => parseInt(hex.slice(at, at + 2), 16));

// Light text means a dark theme, whichever program shows the page. JupyterLab at times takes an
// output out of the page, where it has no colour. Its return is a resize, so it is then drawn
// again.
export const isDark = (node) =>
  node.isConnected && Number(getComputedStyle(node).color.match(/[\d.]+/g)[1]) > 127;

export class Scale {
  constructor(peak, { log, signed, dark }) {
    this.peak = Math.max(peak, log ? 10 * LOG_FLOOR : 1e-9);
    this.log = log;
    this.signed = signed;
    const theme = dark ? "dark" : "light";
    this.stops = STOPS[signed ? `${theme}Signed` : theme];
    this.hidden = dark ? [58, 58, 58] : [222, 222, 222];
    const stops = this.stops.map(channels);
    this.table = Array.from({ length: 255 }, (_, level) => {
      const at = (level / 254) * (stops.length - 1);
      const below = Math.min(Math.floor(at), stops.length - 2);
      return stops[below].map((low, channel) =>
        Math.round(low + (at - below) * (stops[below + 1][channel] - low)),
      );
    });
  }

  // [red, green, blue]
  colour(value) {
    const size = Math.abs(value) || 0;
    const logShare = Math.log(size / LOG_FLOOR) / Math.log(this.peak / LOG_FLOOR);
    const share = clamp(this.log ? logShare : size / this.peak, 0, 1);
    const signedShare = value < 0 ? -share : share;
    const level = this.signed ? 0.5 + signedShare / 2 : share;
    return this.table[Math.round(254 * level)];
  }

  bar() {
    const floor = this.log ? LOG_FLOOR : 0;
    const low = this.signed ? -this.peak : floor;
    const strip = styled(element("i"), { background: `linear-gradient(to right, ${this.stops})` });
    return element("span", "kit-bar", figures(low, 2), strip, figures(this.peak, 2));
  }
}

export const peakOf = (values) =>
  values.reduce((peak, value) => Math.max(peak, Math.abs(value) || 0), 0);
