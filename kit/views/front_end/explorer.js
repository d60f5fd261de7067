// The attention explorer: the controls and three linked panes, in a live widget or in a saved page.

import { isDark } from "./colours.js";
import { clamp, element } from "./elements.js";
import { HeadGrid } from "./heads.js";
import { WeightMap } from "./map.js";
import { Store, unpack } from "./store.js";
import { ShadedText } from "./text.js";

const HELP = "Scroll to zoom, drag to pan, click a row to pick a query. Arrow keys step through layers and heads.";
const WAITING = "Waiting for the kernel. If it has stopped or restarted, run this cell again to see more.";
const SEND_AFTER_MS = 40;
const PATIENCE_MS = 1500;

class Explorer {
  // `send` tells the kernel of a new view, and a saved page has none. `note` stays on show.
  constructor(parent, about, view, { send, note = "" }) {
    Object.assign(this, { about, view, send, note, store: new Store(), inputs: {} });
    const actions = {
      change: (changes) => this.change(changes),
      tell: (...parts) => this.readout.replaceChildren(...(parts.length ? parts : [element("i", "", HELP)])),
      highlight: (key) => this.map.highlight(key),
    };
    this.heads = new HeadGrid(about, actions);
    this.map = new WeightMap(about, this.store, actions);
    this.text = new ShadedText(about, this.store, actions);
    [this.readout, this.status] = [element("div", "kit-readout"), element("div", "kit-status")];
    const panes = element("div", "kit-panes", this.heads.node, this.map.node, this.text.node);
    const classes = "kit-explorer tex2jax_ignore mathjax_ignore";
    this.root = element("div", classes, this.#controls(), panes, this.readout, this.status);
    this.root.tabIndex = 0;
    this.root.dataset.lmSuppressShortcuts = true; // or JupyterLab takes the arrow keys
    this.root.onkeydown = (event) => this.#onKey(event);
    parent.append(this.root);
    actions.tell();

    const redraw = () => this.redraw();
    this.observers = [new ResizeObserver(redraw), new MutationObserver(redraw)];
    this.observers[0].observe(this.map.canvas);
    this.observers[1].observe(document.body, { attributes: true }); // where notebooks name their theme
    this.systemTheme = matchMedia("(prefers-color-scheme: dark)");
    this.systemTheme.onchange = redraw;
  }

  close() {
    for (const observer of this.observers) observer.disconnect();
    this.systemTheme.onchange = null;
    cancelAnimationFrame(this.frame);
    clearTimeout(this.sending);
  }

  async receive(bytes) {
    if (bytes?.byteLength) this.store.add(await unpack(bytes));
    this.redraw();
  }

  // Draw at once from what is here, and ask the kernel for more when the user pauses.
  change(changes) {
    this.view = { ...this.view, ...changes };
    this.redraw();
    if (!this.send) return;
    clearTimeout(this.sending);
    this.sending = setTimeout(() => {
      this.sending = null;
      this.send(this.view);
      this.redraw();
    }, SEND_AFTER_MS);
  }

  redraw() {
    this.root.ariaBusy = true;
    cancelAnimationFrame(this.frame);
    this.frame = requestAnimationFrame(() => this.#draw());
  }

  #draw() {
    const { view, store } = this;
    const signed = view.side === "change";
    const quantity = (signed ? "change in " : "") + this.about.quantity;
    const noMap = this.send ? "Computing…" : "This head was not saved. Those with a dot were.";
    const look = { signed, quantity, noMap, log: view.log_scale, dark: isDark(this.root) };
    this.root.style.colorScheme = look.dark ? "dark" : "light";
    for (const [name, input] of Object.entries(this.inputs)) {
      if (input.type === "checkbox") input.checked = view[name];
      else if (input.type !== "number" || input !== document.activeElement) input.value = view[name];
    }
    this.heads.draw(view, look, (other) => !this.send && store.tiles(other).length > 0);
    this.map.draw(view, look);
    this.text.draw(view, look);

    const waiting = Boolean(this.send) && (!store.isSharp(view) || this.text.weights.some(isNaN));
    this.root.ariaBusy = waiting || Boolean(this.sending);
    this.status.textContent = this.note;
    clearTimeout(this.impatient);
    if (waiting) this.impatient = setTimeout(() => (this.status.textContent ||= WAITING), PATIENCE_MS);
  }

  #controls() {
    const { about } = this;
    const last = about.tokens.length - 1;
    const labelled = (label, name, input, read) => {
      this.inputs[name] = Object.assign(input, { ariaLabel: label, onchange: () => this.change({ [name]: read() }) });
      return element("label", "", label, input);
    };
    const select = (label, name, options) => {
      const input = element("select", "", ...options.map((option) => new Option(option)));
      return labelled(label, name, input, () => options[input.selectedIndex]);
    };
    const button = (label, onclick) => Object.assign(element("button", "", label), { onclick });
    const log = Object.assign(element("input"), { type: "checkbox" });
    const query = Object.assign(element("input"), { type: "number", min: 0, max: last });
    return element(
      "div",
      "kit-controls",
      this.send && about.sides.length > 1 ? select("show", "side", about.sides) : "",
      select("score", "score", Object.keys(about.scores)),
      select("layer", "layer", about.layers),
      select("head", "head", [...Array(about.heads).keys()]),
      this.send ? select("pool", "mode", ["max", "mean"]) : "",
      labelled("query", "query", query, () => (query.value = clamp(Math.round(query.value), 0, last))),
      labelled("log colour", "log_scale", log, () => log.checked),
      button("reset", () => this.#reset()),
    );
  }

  #reset() {
    const whole = [0, this.about.tokens.length - 1];
    this.map.edges = {};
    this.change({ rows: whole, cols: whole });
  }

  #onKey(event) {
    if (event.target.matches("select, input[type=number]") || event.ctrlKey || event.metaKey || event.altKey) return;
    const { view, about } = this;
    const stepped = (index, by, count) => clamp(index + by, 0, count - 1);
    const stepLayer = (by) => about.layers[stepped(about.layers.indexOf(view.layer), by, about.layers.length)];
    const action = {
      ArrowUp: () => this.change({ layer: stepLayer(-1) }),
      ArrowDown: () => this.change({ layer: stepLayer(1) }),
      ArrowLeft: () => this.change({ head: stepped(view.head, -1, about.heads) }),
      ArrowRight: () => this.change({ head: stepped(view.head, 1, about.heads) }),
      ",": () => this.change({ query: stepped(view.query, -1, about.tokens.length) }),
      ".": () => this.change({ query: stepped(view.query, 1, about.tokens.length) }),
      "+": () => this.map.zoom(0.5),
      "-": () => this.map.zoom(2),
      0: () => this.#reset(),
    }[event.key];
    if (!action) return;
    event.preventDefault();
    event.stopPropagation();
    action();
  }
}

// Draw a page that has no kernel. Its packets are in base64, and the first is `about`.
export async function renderSaved(parent, { view, note, packets }) {
  const decoded = packets.map((text) => Uint8Array.from(atob(text), (char) => char.charCodeAt(0)));
  const [about, ...weights] = await Promise.all(decoded.map(unpack));
  const explorer = new Explorer(parent, about, view, { note });
  for (const packet of weights) explorer.store.add(packet);
  explorer.redraw();
}

// anywidget's entry point.
async function render({ model, el }) {
  const send = (view) => {
    model.set("view", view);
    model.save_changes();
  };
  const explorer = new Explorer(el, await unpack(model.get("about")), model.get("view"), { send });
  const follow = (name, action) => {
    model.on(`change:${name}`, () => action(model.get(name)));
    action(model.get(name));
  };
  for (const name of ["overview", "detail", "row"]) follow(name, (bytes) => explorer.receive(bytes));
  follow("view", (view) => Object.assign(explorer, { view }).redraw());
  follow("message", (note) => Object.assign(explorer, { note }).redraw());
  return () => explorer.close();
}

export default { render };
