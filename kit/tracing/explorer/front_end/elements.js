// Small helpers for the page. Text goes in only as text nodes, so a token is never read as markup.

export function element(tag, className, ...children) {
  const node = document.createElement(tag);
  if (className) node.className = className;
  node.append(...children);
  return node;
}

export function styled(node, style) {
  Object.assign(node.style, style);
  return node;
}

export const clamp = (value, low, high) => Math.min(Math.max(value, low), high);
export const percent = (share) => `${100 * share}%`;
export const grouped = (integer) => integer.toLocaleString("en-US");
export const figures = (value, digits) =>
  value && Math.abs(value) < 1e-4
    ? value.toExponential(digits - 1)
    : `${Number(value.toPrecision(digits))}`;

// A token with its white space made visible. An empty one holds later bytes of the character before
// it.
export function tokenLabel(tokens, index) {
  let start = index;
  while (start > 0 && !tokens[start]) start--;
  const text = start === index ? tokens[index] : `…${[...tokens[start]].at(-1) ?? ""}`;
  const visible = { " ": "·", "\n": "↵", "\t": "⇥" };
  const shown = text.replace(
    /[\0- ]/g,
    (char) => visible[char] ?? String.fromCharCode(0x2400 + char.charCodeAt(0)),
  );
  return element("bdi", "kit-token", shown);
}

// A key that is visible has at least 1e-35, which stands for anything too small to hold.
export const SMALLEST = 1e-30;

// One cell of the map in words.
export function describeCell(about, look, query, key, value) {
  const named = (role, index) => [`${role} ${grouped(index)} `, tokenLabel(about.tokens, index)];
  let said = `${look.quantity} ${figures(value, 6)}`;
  if (isNaN(value)) said = `this ${look.quantity} is not known here`;
  else if (about.isPadding.has(key)) said = "hidden, because it is padding";
  else if (value === 0 && (look.showsHidden || key > query)) said = "hidden from this query";
  else if (value && Math.abs(value) < SMALLEST)
    said = `visible, with ${look.quantity} below ${SMALLEST}`;
  return [...named("query", query), " on ", ...named("key", key), `: ${said}`];
}
