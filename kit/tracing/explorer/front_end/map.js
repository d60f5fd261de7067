// One head's map: queries run down and keys across. It zooms and pans on the tiles that are already
// here.

import { Scale, peakOf } from "./colours.js";
import {
  clamp,
  describeCell,
  element,
  figures,
  grouped,
  percent,
  styled,
  tokenLabel,
} from "./elements.js";
import { blocksAcross } from "./store.js";

const MOST_LABELS = 40;
const NARROWEST = 8;
const DRAG_PIXELS = 4;
const AXES = ["rows", "cols"];

export class WeightMap {
  // For each axis, the edges of the part in view, in tokens. They are fractions while the user pans
  // and zooms.
  edges = {};

  constructor(about, store, { change, tell }) {
    Object.assign(this, { about, store, change, tell });
    this.canvas = element("canvas");
    this.title = element("div", "kit-title");
    this.lines = element("div", "kit-lines");
    this.spot = element("div", "kit-lines");
    this.ticks = {
      rows: element("div", "kit-ticks kit-rows"),
      cols: element("div", "kit-ticks kit-cols"),
    };
    const plot = element("div", "kit-plot", this.canvas, this.lines, this.spot);
    this.node = element("div", "kit-map", this.title, this.ticks.rows, plot, this.ticks.cols);
    this.#listen();
  }

  // Multiply the extent by `by`, keeping the point at these shares of the height and width where it
  // is.
  zoom(by, shares = { rows: 0.5, cols: 0.5 }) {
    if (!this.view) return;
    this.#move((axis, [low, high]) => {
      const length = this.about.tokens.length;
      const extent = clamp((high - low) * by, Math.min(NARROWEST, high - low), length);
      return [low + shares[axis] * (high - low - extent), extent];
    });
  }

  draw(view, look) {
    Object.assign(this, { view, look });
    for (const axis of AXES) {
      if (`${this.#range(axis)}` !== `${view[axis]}`)
        this.edges[axis] = [view[axis][0], view[axis][1] + 1];
      this.ticks[axis].replaceChildren(...this.#ticksOf(axis));
    }
    const scale = this.#paint();
    this.title.replaceChildren(
      element("b", "", `layer ${view.layer}, head ${view.head}`),
      look.quantity,
      scale.bar(),
    );
    if (look.showsHidden)
      this.title.append(
        styled(element("small", "kit-swatch", "hidden"), { background: `rgb(${scale.hidden})` }),
      );
    const marks = Object.entries(this.about.marks).flatMap(([name, at], index) => [
      this.#line("kit-mark", "rows", at, 0, element("small", index % 2 ? "kit-below" : "", name)),
      this.#line("kit-mark", "cols", at, 0),
    ]);
    this.lines.replaceChildren(...marks, this.#line("kit-query", "rows", view.query, 1));
    if (look.showsKey) this.lines.append(this.#line("kit-chosen-key", "cols", view.key, 1));
    if (!this.store.tiles(view).length) this.lines.append(element("p", "", look.noMap));
    if (this.pointer) this.#describe();
  }

  // Outline one key's column, or none.
  highlight(key) {
    this.spot.replaceChildren(
      key === undefined || !this.view ? "" : this.#line("kit-key", "cols", key, 1),
    );
  }

  #listen() {
    const { canvas } = this;
    const sharesOf = ({ clientX, clientY }) => {
      const box = canvas.getBoundingClientRect();
      return { rows: (clientY - box.top) / box.height, cols: (clientX - box.left) / box.width };
    };
    let press;
    canvas.onpointerdown = (event) => {
      if (event.button || !this.view) return;
      press = { event, shares: sharesOf(event), edges: { ...this.edges }, dragged: false };
      canvas.setPointerCapture(event.pointerId);
    };
    canvas.onpointermove = (event) => {
      if (!this.view) return;
      this.pointer = sharesOf(event);
      if (press)
        press.dragged ||=
          Math.hypot(event.x - press.event.x, event.y - press.event.y) > DRAG_PIXELS;
      if (!press?.dragged) return this.#describe();
      this.#move((axis) => {
        const [low, high] = press.edges[axis];
        return [low - (this.pointer[axis] - press.shares[axis]) * (high - low), high - low];
      });
    };
    canvas.onpointerup = () => {
      const [query, key] = AXES.map((axis) => press && this.#tokenAt(axis, press.shares));
      if (press && !press.dragged) this.change({ query, key });
    };
    canvas.onlostpointercapture = () => (press = undefined);
    canvas.onpointerleave = () => {
      this.pointer = undefined;
      this.tell();
    };
    canvas.onwheel = (event) => {
      const isWhole = (axis) =>
        this.view[axis][1] - this.view[axis][0] + 1 === this.about.tokens.length;
      // Zoomed out, the page scrolls instead.
      if (!this.view || (event.deltaY >= 0 && AXES.every(isWhole))) return;
      event.preventDefault();
      this.zoom(2 ** clamp(event.deltaY / (event.deltaMode ? 6 : 200), -2, 2), sharesOf(event));
    };
  }

  // `place(axis, edges)` gives an axis its new start and extent.
  #move(place) {
    for (const axis of AXES) {
      const [start, extent] = place(axis, this.edges[axis]);
      const low = clamp(start, 0, this.about.tokens.length - extent);
      this.edges[axis] = [low, low + extent];
    }
    this.change({ rows: this.#range("rows"), cols: this.#range("cols") });
  }

  // The first and last token in view.
  #range(axis) {
    const [low, high] = this.edges[axis] ?? [];
    return [Math.floor(low + 1e-6), Math.ceil(high - 1e-6) - 1];
  }

  #share(axis, position) {
    const [low, high] = this.edges[axis];
    return (position - low) / (high - low);
  }

  #tokenAt(axis, shares) {
    const [low, high] = this.edges[axis];
    return clamp(Math.floor(low + shares[axis] * (high - low)), ...this.#range(axis));
  }

  #line(className, axis, start, extent, ...children) {
    const from = this.#share(axis, start);
    const to = this.#share(axis, start + extent);
    const [place, size] = axis === "rows" ? ["top", "height"] : ["left", "width"];
    const node = element("div", `${className} kit-${axis}`, ...children);
    return styled(node, { [place]: percent(from), [size]: percent(to - from) });
  }

  #ticksOf(axis) {
    const [first, last] = this.#range(axis);
    const labelled = last - first < MOST_LABELS;
    const power = 10 ** Math.floor(Math.log10((last - first) / 5));
    const step = labelled
      ? 1
      : [1, 2, 5, 10].map((size) => size * power).find((size) => (last - first) / size <= 6);
    const name = axis === "rows" ? "queries" : "keys";
    const ticks = [element("b", "", `${name} ${grouped(first)} to ${grouped(last)}`)];
    for (let index = Math.ceil(first / step) * step; index <= last; index += step) {
      const share = this.#share(axis, index + 0.5);
      const tick = labelled ? tokenLabel(this.about.tokens, index) : null;
      const node = element("span", labelled ? "kit-word" : "", tick ?? grouped(index));
      if (share >= 0 && share <= 1)
        ticks.push(styled(node, { [axis === "rows" ? "top" : "left"]: percent(share) }));
    }
    return ticks;
  }

  // Fill a value for each pixel, then colour them. Returns the colour scale.
  #paint() {
    const size = (this.canvas.width = this.canvas.height = this.canvas.clientWidth || 384);
    const pixels = new Float32Array(size * size);
    // The pixels from and to which a run of tokens lies. A run narrower than a pixel still gets
    // one.
    const span = (axis, start, stop) => {
      const from = this.#share(axis, start) * size;
      const to = this.#share(axis, stop) * size;
      const first = clamp(Math.round(from), 0, size - 1);
      return to <= 0 || from >= size ? [0, 0] : [first, clamp(Math.round(to), first + 1, size)];
    };
    const spans = (axis, [first, last], step) =>
      Array.from({ length: Math.ceil((last + 1 - first) / step) }, (_, index) =>
        span(axis, first + index * step, Math.min(last + 1, first + (index + 1) * step)),
      );
    // Where blocks share a pixel the largest wins, so that one strong cell stays visible.
    const fill = (ys, xs, value) => {
      for (let y = ys[0]; y < ys[1]; y++) {
        for (let at = y * size + xs[0]; at < y * size + xs[1]; at++) {
          if (Math.abs(value) > Math.abs(pixels[at])) pixels[at] = value;
        }
      }
    };

    const [first, last] = this.#range("rows");
    // Close up, pooled blocks would hide the single weights that an exported file has kept.
    this.showsLargest = this.store.find("largest", this.view) && last - first < size;
    if (this.showsLargest) {
      for (let query = first; query <= last; query++) {
        for (const [key, weight] of this.store.largest(this.view, query)) {
          fill(span("rows", query, query + 1), span("cols", key, key + 1), weight);
        }
      }
    }
    for (const tile of this.showsLargest ? [] : this.store.tiles(this.view)) {
      const [top, bottom] = span("rows", tile.rows[0], tile.rows[1] + 1);
      const [left, right] = span("cols", tile.cols[0], tile.cols[1] + 1);
      for (let y = top; y < bottom; y++) pixels.fill(0, y * size + left, y * size + right);
      const columns = spans("cols", tile.cols, tile.wide);
      const across = blocksAcross(tile);
      spans("rows", tile.rows, tile.tall).forEach((ys, row) => {
        if (ys[1])
          columns.forEach((xs, column) => fill(ys, xs, tile.values[row * across + column]));
      });
    }

    const scale = new Scale(peakOf(pixels), this.look);
    const image = new ImageData(size, size);
    image.data.fill(255);
    const marksHidden =
      this.look.showsHidden && !this.showsLargest && this.store.tiles(this.view).length;
    pixels.forEach((value, at) => {
      const colour = marksHidden && value === 0 ? scale.hidden : scale.colour(value);
      for (let channel = 0; channel < 3; channel++) image.data[4 * at + channel] = colour[channel];
    });
    this.canvas.getContext("2d").putImageData(image, 0, 0);
    return scale;
  }

  #describe() {
    const { about, store, view } = this;
    const [query, key] = AXES.map((axis) => this.#tokenAt(axis, this.pointer));
    const block = store.block(view, query, key);
    const exact = store.reader(view)(query, key);
    const cell = describeCell(about, this.look, query, key, exact);
    if (!block || !isNaN(exact)) return this.tell(...cell);
    const [rows, cols] = AXES.map((axis) => block[axis].map(grouped).join(" to "));
    const value = `${view.mode} ${figures(block.value, 2)}`;
    const pooled = `pooled block of queries ${rows} and keys ${cols}, ${value}`;
    const lacking = this.showsLargest ? "not kept in this file; " : "";
    this.tell(...cell.slice(0, -1), `: ${lacking}${pooled}`);
  }
}
