// The attention explorer: the controls and three linked panes, in a live widget or in a saved page.

import { isDark } from "./colours.js";
import { clamp, element } from "./elements.js";
import { EDGE_SCORE, HeadGrid } from "./heads.js";
import { WeightMap } from "./map.js";
import { Store, unpack } from "./store.js";
import { ShadedText } from "./text.js";

const HELP =
  "Scroll up to zoom, and drag to pan. Click a word for the query, or shift-click for the key. " +
  "Arrows change the head.";
const WAITING =
  "Waiting for the kernel. If it has stopped or restarted, run this cell again to see more.";
const SEND_AFTER_MS = 40;
const PATIENCE_MS = 1500;

class Explorer {
  // `send` tells the kernel of a new view, and a saved page has none. `note` stays on show.
  constructor(parent, about, view, { send, note = "" }) {
    Object.assign(this, { about, view, send, note, store: new Store(), inputs: {} });
    about.isPadding = new Set(about.padding);
    const actions = {
      change: (changes) => this.change(changes),
      goTo: (changes, cell) => this.#goTo(changes, cell),
      tell: (...parts) =>
        this.readout.replaceChildren(...(parts.length ? parts : [element("i", "", HELP)])),
      highlight: (key) => this.map.highlight(key),
    };
    this.heads = new HeadGrid(about, this.store, actions);
    this.map = new WeightMap(about, this.store, actions);
    this.text = new ShadedText(about, this.store, actions);
    this.readout = element("div", "kit-readout");
    this.status = element("div", "kit-status");
    this.caption = element("div", "kit-caption");
    const panes = element("div", "kit-panes", this.heads.node, this.map.node, this.text.node);
    const classes = "kit-explorer tex2jax_ignore mathjax_ignore";
    this.root = element(
      "div",
      classes,
      this.#controls(),
      this.readout,
      panes,
      this.status,
      this.caption,
    );
    this.root.tabIndex = 0;
    // JupyterLab would take the arrows and the letters. It keeps shortcuts such as Ctrl+S and
    // Shift+Enter.
    this.shareKeys = (event) => {
      const isLabs =
        event.ctrlKey || event.metaKey || event.altKey || (event.shiftKey && event.key === "Enter");
      this.root.toggleAttribute("data-lm-suppress-shortcuts", !isLabs);
    };
    window.addEventListener("keydown", this.shareKeys, true);
    this.root.onkeydown = (event) => this.#onKey(event);
    parent.append(this.root);
    actions.tell();

    const redraw = () => this.redraw();
    this.observers = [new ResizeObserver(redraw), new MutationObserver(redraw)];
    this.observers[0].observe(this.map.canvas);
    // Notebooks name their theme in an attribute of the body.
    this.observers[1].observe(document.body, { attributes: true });
    this.systemTheme = matchMedia("(prefers-color-scheme: dark)");
    this.systemTheme.onchange = redraw;
  }

  close() {
    for (const observer of this.observers) observer.disconnect();
    this.systemTheme.onchange = null;
    window.removeEventListener("keydown", this.shareKeys, true);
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

  // Choose a query or a key, and bring a zoomed map to it, or to all of `cell`.
  #goTo(changes, cell) {
    const places = { rows: cell?.[0] ?? changes.query, cols: cell?.[1] ?? changes.key };
    for (const [axis, at] of Object.entries(places)) {
      const [first, last] = this.view[axis];
      const start = clamp(
        at - Math.ceil((last - first) / 2),
        0,
        this.about.tokens.length - 1 - (last - first),
      );
      if (at < first || at > last) changes[axis] = [start, start + last - first];
    }
    this.change(changes);
  }

  redraw() {
    this.root.ariaBusy = true;
    cancelAnimationFrame(this.frame);
    this.frame = requestAnimationFrame(() => this.#draw());
  }

  #draw() {
    const { view, store } = this;
    if (!view.rows) return; // the kernel has not sent the controls yet
    const isChange = view.side === "change";
    const signed = isChange || this.about.signed;
    const quantity = (isChange ? "change in " : "") + this.about.quantity;
    const noMap = this.send ? "Computing…" : "This head was not saved. Those with a dot were.";
    const look = {
      signed,
      quantity,
      noMap,
      log: view.log_scale,
      dark: isDark(this.root),
      showsHidden: !isChange,
    };
    look.showsKey = view.key > 0 || view.shade === "column" || view.score === EDGE_SCORE;
    this.caption.textContent = this.caption.title =
      this.about.captions?.[this.about.sides.indexOf(view.side)] ?? "";
    this.root.style.colorScheme = look.dark ? "dark" : "light";
    for (const [name, input] of Object.entries(this.inputs)) {
      if (input.type === "checkbox") input.checked = view[name];
      else if (input.type !== "number" || input !== document.activeElement)
        input.value = view[name];
    }
    this.heads.draw(view, look, (other) => !this.send && store.tiles(other).length > 0);
    this.map.draw(view, look);
    this.text.draw(view, look);

    const lacksEdge = view.score === EDGE_SCORE && !store.find("edge", view);
    const waiting =
      Boolean(this.send) && (!store.isSharp(view) || this.text.weights.some(isNaN) || lacksEdge);
    this.root.ariaBusy = waiting || Boolean(this.sending);
    this.status.textContent = this.note;
    clearTimeout(this.impatient);
    if (waiting)
      this.impatient = setTimeout(() => (this.status.textContent ||= WAITING), PATIENCE_MS);
  }

  #controls() {
    const { about } = this;
    const last = about.tokens.length - 1;
    const labelled = (label, name, input, read) => {
      this.inputs[name] = Object.assign(input, {
        ariaLabel: label,
        onchange: () => this.#goTo({ [name]: read() }),
      });
      return element("label", "", label, input);
    };
    const select = (label, name, options) => {
      const input = element("select", "", ...options.map((option) => new Option(option)));
      return labelled(label, name, input, () => options[input.selectedIndex]);
    };
    const button = (label, onclick) => Object.assign(element("button", "", label), { onclick });
    const log = Object.assign(element("input"), { type: "checkbox" });
    const position = (name) => {
      const input = Object.assign(element("input"), { type: "number", min: 0, max: last });
      input.onkeydown = (event) => event.key === "Enter" && input.onchange();
      return labelled(
        name,
        name,
        input,
        () => (input.value = clamp(Math.round(input.value), 0, last)),
      );
    };
    return element(
      "div",
      "kit-controls",
      this.send && about.sides.length > 1 ? select("show", "side", about.sides) : "",
      select("score", "score", [...Object.keys(about.scores), EDGE_SCORE]),
      select("layer", "layer", about.layers),
      select("head", "head", [...Array(about.heads).keys()]),
      this.send ? select("pool", "mode", ["max", "mean"]) : "",
      position("query"),
      position("key"),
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
    const isTyping = event.target.matches("select, input:not([type=checkbox])");
    if (isTyping || event.ctrlKey || event.metaKey || event.altKey) return;
    const { view, about } = this;
    const stepped = (index, by, count) => clamp(index + by, 0, count - 1);
    const stepLayer = (by) =>
      about.layers[stepped(about.layers.indexOf(view.layer), by, about.layers.length)];
    const action = {
      ArrowUp: () => this.change({ layer: stepLayer(-1) }),
      ArrowDown: () => this.change({ layer: stepLayer(1) }),
      ArrowLeft: () => this.change({ head: stepped(view.head, -1, about.heads) }),
      ArrowRight: () => this.change({ head: stepped(view.head, 1, about.heads) }),
      ",": () => this.#goTo({ query: stepped(view.query, -1, about.tokens.length) }),
      ".": () => this.#goTo({ query: stepped(view.query, 1, about.tokens.length) }),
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
export async function renderSaved(parent, { view, note, packets, style }) {
  // JupyterLab would confine a style that is inside an output.
  document.head.append(element("style", "", style));
  parent.classList.add("kit-saved");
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
  if (!model.get("about")?.byteLength)
    await new Promise((arrived) => model.on("change:about", arrived));
  const explorer = new Explorer(el, await unpack(model.get("about")), model.get("view"), { send });
  const follow = (name, action) => {
    model.on(`change:${name}`, () => action(model.get(name)));
    action(model.get(name));
  };
  for (const name of ["overview", "detail", "row", "column", "edge"])
    follow(name, (bytes) => explorer.receive(bytes));
  // A late answer from the kernel must not take back what the user has done since.
  follow("view", (view) => {
    if (explorer.sending) return;
    explorer.view = view;
    explorer.redraw();
  });
  follow("message", (note) => {
    explorer.note = note;
    explorer.redraw();
  });
  return () => explorer.close();
}

export default { render };
