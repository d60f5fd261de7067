// The text, shaded by the square root of one query's weights, or of the weights on one key.

import { peakOf } from "./colours.js";
import { SMALLEST, describeCell, element, figures, grouped, tokenLabel } from "./elements.js";

const SHOWN_WHOLE = 1500; // tokens; a longer text is cut down to the passages that matter
const NEAR_QUERY = 200;
const NEAR_KEY = 24;
const PASSAGES = 30;

export class ShadedText {
  constructor(about, store, { change, goTo, tell, highlight }) {
    Object.assign(this, { about, store, goTo, weights: [] });
    this.title = element("div", "kit-title");
    this.keys = element("div", "kit-strongest");
    this.text = element("div", "kit-text");
    this.shade = element(
      "select",
      "",
      new Option("query's row", "row"),
      new Option("key's column", "column"),
    );
    Object.assign(this.shade, {
      ariaLabel: "shade by",
      onchange: () => change({ shade: this.shade.value }),
    });
    this.search = Object.assign(element("input"), {
      type: "search",
      placeholder: "find text",
      ariaLabel: "find text",
    });
    this.search.onkeydown = (event) => event.key === "Enter" && tell(this.#findNext());
    const controls = element("div", "kit-controls", this.shade, this.search);
    this.node = element("div", "kit-reader", controls, this.title, this.keys, this.text);

    const indexOf = (event) => Number(event.target.closest("[data-key]")?.dataset.key);
    this.node.onpointerover = this.node.onpointerleave = (event) => {
      const index = indexOf(event);
      const cell = this.#cell(indexOf(event));
      highlight(isNaN(index) ? undefined : cell[1]);
      tell(...(isNaN(index) ? [] : describeCell(about, this.look, ...cell, this.weights[index])));
    };
    // A click moves the token that the shading is about, and a shift-click or a click in the list
    // picks the other end.
    const pick = (event, otherEnd) => {
      if (isNaN(indexOf(event))) return;
      goTo(
        { [this.byKey === otherEnd ? "query" : "key"]: indexOf(event) },
        otherEnd && this.#cell(indexOf(event)),
      );
      this.sought = indexOf(event);
    };
    this.text.onclick = (event) => pick(event, event.shiftKey);
    this.keys.onclick = (event) => pick(event, true);
  }

  draw(view, look) {
    const { tokens } = this.about;
    const { query, key } = view;
    const byKey = view.shade === "column";
    const read = this.store.reader(view);
    Object.assign(this, { query, key, byKey, look });
    this.shade.value = view.shade ?? "row";
    const weights = Float32Array.from(tokens, (_, index) => read(...this.#cell(index)));
    // A notebook draws a cell while it is off screen, where the text cannot scroll to the query.
    const isShown = this.text.clientHeight > 0;
    const state = [query, key, byKey, look.quantity, look.showsKey, this.sought, isShown].join();
    if (state === this.state && weights.every((x, index) => Object.is(x, this.weights[index])))
      return;
    Object.assign(this, { weights, state });

    const ranked = [...weights.keys()].filter((index) => Math.abs(weights[index]) > SMALLEST);
    ranked.sort((a, b) => Math.abs(weights[b]) - Math.abs(weights[a]));
    const unknown = weights.reduce((count, weight) => count + isNaN(weight), 0);
    const known = (byKey ? tokens.length - key : query + 1) - unknown;
    const [role, other, centre] = byKey ? ["key", "from query", key] : ["query", "on key", query];
    this.title.replaceChildren(
      element("b", "", `${role} ${grouped(centre)}`),
      tokenLabel(tokens, centre),
    );
    if (!byKey && query + 1 < tokens.length)
      this.title.append("writes", tokenLabel(tokens, query + 1));
    if (unknown) this.title.append(`(${known ? `only ${grouped(known)}` : "no"} weights known)`);
    const chip = (at) =>
      this.#keyed(
        at,
        `${figures(weights[at], 3)} ${other} ${grouped(at)} `,
        tokenLabel(tokens, at),
      );
    this.keys.replaceChildren(...ranked.slice(0, 3).map(chip));

    const shown = new Uint8Array(tokens.length).fill(tokens.length <= SHOWN_WHOLE);
    const showNear = (at, reach) => shown.fill(1, Math.max(0, at - reach), at + reach + 1);
    showNear(centre, NEAR_QUERY);
    for (const at of [query, key, ...ranked.slice(0, PASSAGES)]) showNear(at, NEAR_KEY);
    this.text.replaceChildren(...this.#passages(shown));
    const sought = [query, key].includes(this.sought) ? this.sought : centre;
    this.#reveal(this.text.querySelector(sought === query ? ".kit-query" : ".kit-chosen-key"));
  }

  // The query and the key that a token of the text stands for.
  #cell(index) {
    return this.byKey ? [index, this.key] : [this.query, index];
  }

  // Make the next match of the search box the key. Returns what to tell the user.
  #findNext() {
    const wanted = this.search.value.toLowerCase();
    const matches = [];
    const pieces = this.about.tokens.map((token) => token.toLowerCase());
    const whole = pieces.join("");
    let index = 0;
    let end = pieces[0].length;
    for (let at = whole.indexOf(wanted); wanted && at >= 0; at = whole.indexOf(wanted, end)) {
      while (end <= at) end += pieces[++index].length;
      matches.push(index);
    }
    if (!matches.length) return "The text does not have that.";
    const next = Math.max(
      0,
      matches.findIndex((at) => at > (this.searched === wanted ? this.sought : -1)),
    );
    this.sought = matches[next];
    this.searched = wanted;
    this.goTo({ key: this.sought });
    const match = `Match ${grouped(next + 1)} of ${grouped(matches.length)}`;
    return `${match} is now the key, at ${grouped(this.sought)}.`;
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
      const opacity = (0.8 * Math.sqrt(size(key) / peak)).toFixed(2);
      if (size(key) > SMALLEST) span.style.background = `rgb(${colour} / ${opacity})`;
      const has = (index) => start <= index && index < stop;
      const isOutside = this.byKey ? stop <= this.key : start > this.query;
      span.classList.toggle("kit-query", has(this.query));
      span.classList.toggle("kit-written", !this.byKey && has(this.query + 1));
      span.classList.toggle("kit-chosen-key", this.look.showsKey && has(this.key));
      span.classList.toggle("kit-later", isOutside);
      span.classList.toggle("kit-padding", this.about.isPadding.has(start));
      span.classList.toggle(
        "kit-hidden",
        this.look.showsHidden && !isOutside && this.weights[key] === 0,
      );
      span.classList.toggle("kit-break", tokens[start].startsWith("\n"));
      const mark = Object.keys(marks).find((name) => has(marks[name]));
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
    if (
      !span ||
      (scrollTop <= span.offsetTop &&
        span.offsetTop + span.offsetHeight <= scrollTop + clientHeight)
    )
      return;
    this.text.scrollTop = span.offsetTop - clientHeight / 2;
  }
}
