// The weights that have reached the browser. packets.py describes the format.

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

  // Every head keeps its overview, so going back to one is instant. Of the other kinds, the latest
  // is kept.
  #slot(kind, { side, layer, head, mode }) {
    if (kind === "overview") return [kind, side, layer, head, mode].join();
    if (kind === "largest") return [kind, side, layer, head].join();
    return kind;
  }

  add(packet) {
    this.#packets.set(this.#slot(packet.kind, packet), packet);
  }

  find(kind, view) {
    const packet = this.#packets.get(this.#slot(kind, view));
    const head = ["side", "layer", "head"];
    const names = { detail: [...head, "mode"], edge: ["side", "query", "key"] }[kind] ?? head;
    return packet && names.every((name) => packet[name] === view[name]) ? packet : undefined;
  }

  // From coarse to sharp.
  tiles(view) {
    return [this.find("overview", view), this.find("detail", view)].filter(Boolean);
  }

  // Whether a kernel could send nothing sharper for the part of the map in view.
  isSharp(view) {
    const fits = (tile, axis) =>
      isExact(tile)
        ? view[axis].every((end) => holds(tile[axis], end))
        : `${tile[axis]}` === `${view[axis]}`;
    return this.tiles(view).some((tile) => fits(tile, "rows") && fits(tile, "cols"));
  }

  // The sharpest block that holds a cell: its first and last query and key, and its value.
  block(view, query, key) {
    const tile = this.tiles(view).findLast(
      (tile) => holds(tile.rows, query) && holds(tile.cols, key),
    );
    if (!tile) return undefined;
    const [row, column] = [
      (query - tile.rows[0]) / tile.tall,
      (key - tile.cols[0]) / tile.wide,
    ].map(Math.floor);
    const ends = ([first, last], at, size) => [
      first + at * size,
      Math.min(last, first + (at + 1) * size - 1),
    ];
    return {
      rows: ends(tile.rows, row, tile.tall),
      cols: ends(tile.cols, column, tile.wide),
      value: tile.values[row * blocksAcross(tile) + column],
    };
  }

  // One query's largest weights as [key, weight], which only an exported file has.
  largest(view, query) {
    const { count = 0, values } = this.find("largest", view) ?? {};
    const at = (rank) => query * count + rank;
    return Array.from({ length: count }, (_, rank) => [
      values[at(rank)],
      values[values.length / 2 + at(rank)],
    ]);
  }

  // A function from a query and a key to their exact value, or to NaN if that is not here. Every
  // pane reads this one.
  reader(view) {
    const tiles = [...this.tiles(view), this.find("row", view), this.find("column", view)];
    const exact = tiles.filter((tile) => tile && isExact(tile));
    const hasLargest = this.find("largest", view);
    return (query, key) => {
      if (key > query) return 0;
      const tile = exact.find((tile) => holds(tile.rows, query) && holds(tile.cols, key));
      if (tile)
        return tile.values[(query - tile.rows[0]) * blocksAcross(tile) + key - tile.cols[0]];
      return (hasLargest && this.largest(view, query).find(([other]) => other === key)?.[1]) ?? NaN;
    };
  }
}
