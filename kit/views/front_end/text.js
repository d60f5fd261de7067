// The text, shaded by the square root of one query's weights.

import { peakOf } from "./colours.js";
import { element, figures, grouped, tokenLabel } from "./elements.js";

const SHOWN_WHOLE = 1500; // tokens; a longer text is cut down to the passages that matter
const NEAR_QUERY = 200;
const NEAR_KEY = 24;
const PASSAGES = 30;

export class ShadedText {
  constructor(about, store, { change, tell, highlight }) {
    Object.assign(this, { about, store });
    [this.title, this.keys, this.text] = ["kit-title", "kit-strongest", "kit-text"].map((name) => element("div", name));
    this.node = element("div", "kit-reader", this.title, this.keys, this.text);
    const keyOf = (event) => event.target.closest("[data-key]")?.dataset.key;
    this.node.onpointerover = this.node.onpointerleave = (event) => {
      const key = keyOf(event) && Number(keyOf(event));
      highlight(key);
      tell(...(key === undefined ? [] : this.#describe(key)));
    };
    this.text.onclick = (event) => keyOf(event) && change({ query: Number(keyOf(event)) });
    this.keys.onclick = (event) => this.#reveal(this.text.querySelector(`[data-key="${keyOf(event)}"]`));
  }

  draw({ query, ...view }, look) {
    const { tokens } = this.about;
    const weights = this.store.row(view, query);
    const same = this.weights?.length === weights.length && weights.every((x, key) => Object.is(x, this.weights[key]));
    if (same && this.quantity === look.quantity) return;
    Object.assign(this, { weights, query, quantity: look.quantity });

    const ranked = [...weights.keys()].filter((key) => Math.abs(weights[key]) > 0);
    ranked.sort((a, b) => Math.abs(weights[b]) - Math.abs(weights[a]));
    const known = weights.reduce((count, weight) => count + !isNaN(weight), 0);
    const partly = known < weights.length ? `(${known ? `only ${grouped(known)}` : "no"} weights known)` : "";
    this.title.replaceChildren(element("b", "", `query ${grouped(query)}`), tokenLabel(tokens, query), partly);
    const chip = (key) => this.#keyed(key, `${figures(weights[key], 3)} on key ${grouped(key)} `, tokenLabel(tokens, key));
    this.keys.replaceChildren(...ranked.slice(0, 3).map(chip));

    const shown = new Uint8Array(tokens.length).fill(tokens.length <= SHOWN_WHOLE);
    const showNear = (at, reach) => shown.fill(1, Math.max(0, at - reach), at + reach + 1);
    showNear(query, NEAR_QUERY);
    for (const key of ranked.slice(0, PASSAGES)) showNear(key, NEAR_KEY);
    this.text.replaceChildren(...this.#passages(shown));
    this.#reveal(this.text.querySelector(".kit-query"));
  }

  *#passages(shown) {
    const { tokens, marks } = this.about;
    const peak = peakOf(this.weights) || 1;
    const size = (key) => Math.abs(this.weights[key]) || 0;
    let skipped = 0;
    // An empty token is the rest of a character, so it shares a span with the token before it.
    for (let start = 0, stop; start < tokens.length; start = stop) {
      let key = start;
      for (stop = start + 1; tokens[stop] === ""; stop++) if (size(stop) > size(key)) key = stop;
      if (!shown.subarray(start, stop).includes(1)) {
        skipped += stop - start;
        continue;
      }
      if (skipped) yield element("i", "", ` [${grouped(skipped)} tokens] `);
      skipped = 0;
      const span = this.#keyed(key, tokens[start]);
      const colour = this.weights[key] < 0 ? "0 114 178" : "230 110 0";
      if (size(key)) span.style.background = `rgb(${colour} / ${(0.8 * Math.sqrt(size(key) / peak)).toFixed(2)})`;
      span.classList.toggle("kit-query", start <= this.query && this.query < stop);
      span.classList.toggle("kit-later", start > this.query);
      span.classList.toggle("kit-break", tokens[start].startsWith("\n"));
      const mark = Object.keys(marks).find((name) => start <= marks[name] && marks[name] < stop);
      if (mark) span.dataset.mark = mark;
      yield span;
    }
    if (skipped) yield element("i", "", ` [${grouped(skipped)} tokens]`);
  }

  #keyed(key, ...children) {
    const span = element("span", "", ...children);
    span.dataset.key = key;
    return span;
  }

  // Not scrollIntoView, which would scroll the notebook too.
  #reveal(span) {
    const { scrollTop, clientHeight } = this.text;
    if (!span || (scrollTop <= span.offsetTop && span.offsetTop + span.offsetHeight <= scrollTop + clientHeight)) return;
    this.text.scrollTop = span.offsetTop - clientHeight / 2;
  }

  #describe(key) {
    const { tokens } = this.about;
    const weight = key > this.query ? 0 : this.weights[key];
    const value = isNaN(weight) ? "this weight is not known here" : `${this.quantity} ${figures(weight, 6)}`;
    const query = [`query ${grouped(this.query)} `, tokenLabel(tokens, this.query)];
    return [...query, ` on key ${grouped(key)} `, tokenLabel(tokens, key), `: ${value}`];
  }
}
