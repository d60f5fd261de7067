// The weights that have reached the browser. kit/views/packets.py describes the format.

export async function unpack(bytes) {
  const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("deflate"));
  const buffer = await new Response(stream).arrayBuffer();
  const size = new DataView(buffer).getUint32(0, true);
  const header = JSON.parse(new TextDecoder().decode(new Uint8Array(buffer, 4, size)));
  return { ...header, values: new Float32Array(buffer, 4 + size) };
}

export const isExact = (tile) => tile.tall === 1 && tile.wide === 1;
export const blocksAcross = (tile) => Math.ceil((tile.cols[1] + 1 - tile.cols[0]) / tile.wide);
const holds = ([first, last], index) => first <= index && index <= last;

export class Store {
  #packets = new Map();

  // Every head keeps its overview, so going back to one is instant. Only the latest detail and row are kept.
  #slot(kind, { side, layer, head, mode }) {
    return kind === "detail" || kind === "row" ? kind : [kind, side, layer, head, kind === "overview" && mode].join();
  }

  add(packet) {
    this.#packets.set(this.#slot(packet.kind, packet), packet);
  }

  find(kind, view) {
    const packet = this.#packets.get(this.#slot(kind, view));
    const names = kind === "detail" ? ["side", "layer", "head", "mode"] : ["side", "layer", "head"];
    return packet && names.every((name) => packet[name] === view[name]) ? packet : undefined;
  }

  // From coarse to sharp.
  tiles(view) {
    return [this.find("overview", view), this.find("detail", view)].filter(Boolean);
  }

  // Whether a kernel could send nothing sharper for the part of the map in view.
  isSharp(view) {
    const fits = (tile, axis) =>
      isExact(tile) ? view[axis].every((end) => holds(tile[axis], end)) : `${tile[axis]}` === `${view[axis]}`;
    return this.tiles(view).some((tile) => fits(tile, "rows") && fits(tile, "cols"));
  }

  // The sharpest block that holds a cell: its first and last query and key, and its value.
  block(view, query, key) {
    const tile = this.tiles(view).findLast((tile) => holds(tile.rows, query) && holds(tile.cols, key));
    if (!tile) return undefined;
    const [row, column] = [(query - tile.rows[0]) / tile.tall, (key - tile.cols[0]) / tile.wide].map(Math.floor);
    const ends = ([first, last], at, size) => [first + at * size, Math.min(last, first + (at + 1) * size - 1)];
    return {
      rows: ends(tile.rows, row, tile.tall),
      cols: ends(tile.cols, column, tile.wide),
      value: tile.values[row * blocksAcross(tile) + column],
      exact: isExact(tile),
    };
  }

  // One query's largest weights as [key, weight], which only an exported file has.
  largest(view, query) {
    const { count = 0, values } = this.find("largest", view) ?? {};
    const at = (rank) => query * count + rank;
    return Array.from({ length: count }, (_, rank) => [values[at(rank)], values[values.length / 2 + at(rank)]]);
  }

  // One query's exact weights on keys 0 to itself, with NaN for those that are not known.
  row(view, query) {
    const weights = new Float32Array(query + 1).fill(NaN);
    for (const [key, weight] of this.largest(view, query)) weights[key] = weight;
    for (const tile of [...this.tiles(view), this.find("row", view)]) {
      if (!tile || !isExact(tile) || !holds(tile.rows, query) || tile.cols[0] > query) continue;
      const start = (query - tile.rows[0]) * blocksAcross(tile);
      weights.set(tile.values.subarray(start, start + Math.min(query, tile.cols[1]) + 1 - tile.cols[0]), tile.cols[0]);
    }
    return weights;
  }
}
