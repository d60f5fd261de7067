// The grid of heads, coloured by a score, or by each head's value for the chosen query and key.

import { Scale, peakOf } from "./colours.js";
import { element, figures, grouped, styled } from "./elements.js";

export const EDGE_SCORE = "query on key";

export class HeadGrid {
  constructor(about, store, { change, tell }) {
    Object.assign(this, { about, store, values: [] });
    this.cells = [];
    const rows = `repeat(${about.layers.length}, minmax(0, 28px)) 14px`;
    const columns = `20px repeat(${about.heads}, minmax(0, 1fr))`;
    const grid = styled(element("div", "kit-grid"), { gridTemplate: `${rows} / ${columns}` });
    const tick = (index, count, most, text) =>
      element("small", "", index % Math.ceil(count / most) ? "" : text);
    about.layers.forEach((layer, row) => {
      grid.append(tick(row, about.layers.length, 16, layer));
      for (let head = 0; head < about.heads; head++) {
        const node = element("div");
        const index = this.cells.length;
        Object.assign(node.dataset, { layer, head });
        node.onclick = () => change({ layer, head });
        node.onpointerenter = () => {
          const value = this.values[index];
          const shown = isNaN(value) ? "has no value here" : figures(value, 3);
          tell(`layer ${layer}, head ${head}: ${this.label} ${shown}`);
        };
        this.cells.push({ node, layer, head });
        grid.append(node);
      }
    });
    grid.append(element("small"));
    for (let head = 0; head < about.heads; head++) grid.append(tick(head, about.heads, 8, head));
    grid.onpointerleave = () => tell();
    this.legend = element("div", "kit-legend");
    this.node = element(
      "div",
      "kit-heads",
      element("div", "kit-title", "layers ↓ heads →"),
      grid,
      this.legend,
    );
  }

  // `isKept` says which heads a saved view has a map for.
  draw(view, look, isKept) {
    const { sides, scores } = this.about;
    const names = Object.keys(scores);
    const count = this.cells.length;
    const start = (sides.indexOf(view.side) * names.length + names.indexOf(view.score)) * count;
    this.values = this.about.values.subarray(start, start + count);
    this.label = (view.side === "change" ? "change in " : "") + scores[view.score];
    if (view.score === EDGE_SCORE) {
      const fromTiles = ({ layer, head }) =>
        this.store.reader({ ...view, layer, head })(view.query, view.key);
      this.values = this.store.find("edge", view)?.values ?? this.cells.map(fromTiles);
      this.label = `${look.quantity} of query ${grouped(view.query)} on key ${grouped(view.key)}`;
    }
    const scale = new Scale(peakOf(this.values), { ...look, log: false });
    const kept = this.cells.map(({ layer, head }) => isKept({ ...view, layer, head }));
    const someLeftOut = kept.includes(false);
    this.cells.forEach(({ node, layer, head }, index) => {
      node.style.backgroundColor = isNaN(this.values[index])
        ? ""
        : `rgb(${scale.colour(this.values[index])})`;
      node.classList.toggle("kit-chosen", layer === view.layer && head === view.head);
      node.classList.toggle("kit-kept", someLeftOut && kept[index]);
    });
    this.legend.replaceChildren(scale.bar(), element("div", "", this.label));
  }
}
