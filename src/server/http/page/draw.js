// Elements, number formats and charts. Text only ever enters the page as text nodes.

/** @typedef {Node | string | null | false} Child */

/** @type {(name: string, className: string, ...children: Child[]) => HTMLElement} */
export function element(name, className, ...children) {
  const made = Object.assign(document.createElement(name), { className });
  made.append(...children.filter(Boolean));
  return made;
}

/** @type {(tone: string, text: string) => HTMLElement} */
export const badge = (tone, text) => element("span", `badge ${tone}`, text);

/** Says which row of an earlier drawing `made` is. @type {(id: string, made: HTMLElement) => HTMLElement} */
export function identified(id, made) {
  made.dataset.id = id;
  return made;
}

/** @type {(name: string, attributes: Record<string, string | number>, ...children: Child[]) => SVGElement} */
function shape(name, attributes, ...children) {
  const made = document.createElementNS("http://www.w3.org/2000/svg", name);
  Object.entries(attributes).forEach(([name, value]) => made.setAttribute(name, value));
  made.append(...children);
  return made;
}

/** Gives `made` the colour that the style sheet calls `name`.
 * @type {<T extends HTMLElement | SVGElement>(name: string, made: T) => T} */
export function tinted(name, made) {
  made.style.color = `var(--${name})`;
  return made;
}

/** @type {(options: Intl.NumberFormatOptions) => (value: number | null) => string} */
function format(options) {
  const formatter = new Intl.NumberFormat("en", options);
  return (value) => (Number.isFinite(value) ? formatter.format(value) : "–");
}

export const count = format({ notation: "compact", maximumSignificantDigits: 3 });
export const percent = format({ style: "percent", maximumFractionDigits: 1 });
export const smallPercent = format({ style: "percent", maximumSignificantDigits: 2 });
const threeDigits = format({ maximumSignificantDigits: 3 });

/** @type {(seconds: number | null) => string} */
export const millis = (seconds) =>
  seconds === null ? "–" : seconds < 0.001 ? `${threeDigits(seconds * 1e6)} µs` : `${threeDigits(seconds * 1000)} ms`;

/** @type {(value: number) => string} */
export function bytes(value) {
  const power = Math.floor(Math.log2(Math.max(value, 1)) / 10);
  return `${threeDigits(value / 1024 ** power)} ${["B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"][power]}`;
}

/** @type {(seconds: number) => string} */
export function duration(seconds) {
  const [size, unit] = [[86400, "d"], [3600, "h"], [60, "min"]].find(([size]) => seconds >= size) ?? [1, "s"];
  return `${Math.floor(seconds / size)} ${unit}`;
}

/** Parts side by side, each a colour and a share of the whole width.
 * @type {(parts: [string, number][]) => HTMLElement} */
export function bar(parts) {
  const pieces = parts.filter(([, share]) => share > 0).map(([colour, share]) => {
    const piece = tinted(colour, element("i", ""));
    piece.style.width = `max(2px, ${share * 100}%)`;
    return piece;
  });
  return element("div", "bar", ...pieces);
}

/** Marks `ranges`, each a first and a last of `size` places.
 * @type {(colour: string, ranges: number[][], size: number) => HTMLElement} */
export function strip(colour, ranges, size) {
  const pieces = ranges.map(([first, last]) => {
    const piece = tinted(colour, element("i", ""));
    Object.assign(piece.style, { left: `${(100 * first) / size}%`, width: `max(1px, ${(100 * (last + 1 - first)) / size}%)` });
    return piece;
  });
  return element("div", "bar strip", ...pieces);
}

/** The seconds that a chart spans. */
const SPAN = 120;

/** A small line of the latest values, with gaps where there are none.
 * @type {(colour: string, values: (number | null)[], top?: number) => SVGElement} */
export function sparkline(colour, values, top = Math.max(...values) || 1) {
  const runs = [[]];
  values.forEach((value, at) =>
    value === null ? runs.push([]) : runs.at(-1).push([SPAN - values.length + at, 1 - value / top]));
  const paths = runs.filter((run) => run.length).flatMap((run) => [
    shape("path", { class: "area", d: `M${run[0][0]},1L${run.join("L")}V1Z` }),
    shape("path", { class: "line", d: `M${run.join("L")}` }),
  ]);
  return tinted(colour, shape("svg", { viewBox: `0 0 ${SPAN - 1} 1`, preserveAspectRatio: "none" }, ...paths));
}

/** The least round step of which four reach `peak`. @type {(peak: number) => number} */
function gridStep(peak) {
  const least = Math.max(peak / 4, 1);
  const power = 10 ** Math.floor(Math.log10(least));
  return [1, 1.5, 2, 2.5, 3, 4, 5, 7.5, 10].find((step) => step * power >= least) * power;
}

/** Fills `box` with stacked bands, a row a second. Returns the row that `pointer`, an x, is over.
 * @type {(box: HTMLElement, colours: string[], rows: number[][], pointer: number | null) => number | null} */
export function stack(box, colours, rows, pointer) {
  const [left, right, top, bottom] = [40, box.clientWidth, 8, box.clientHeight - 20];
  const height = (row, bands) => row.slice(0, bands).reduce((sum, value) => sum + value, 0);
  const step = gridStep(Math.max(0, ...rows.map((row) => height(row, colours.length))));
  const perSecond = (right - left) / (SPAN - 1);
  const x = (at) => right - (rows.length - 1 - at) * perSecond;
  const y = (value) => bottom - (value / (4 * step)) * (bottom - top);

  const grid = [0, 1, 2, 3, 4].flatMap((line) => [
    shape("line", { x1: left, x2: right, y1: y(line * step), y2: y(line * step) }),
    shape("text", { x: left - 7, y: y(line * step) + 4, "text-anchor": "end" }, count(line * step)),
  ]);
  const times = [["2 min ago", "start"], ["1 min ago", "middle"], ["now", "end"]].map(([text, anchor], at) =>
    shape("text", { x: left + (at * (right - left)) / 2, y: bottom + 17, "text-anchor": anchor }, text));
  const edge = (bands) => rows.map((row, at) => `${x(at)},${y(height(row, bands))}`);
  const bands = colours.map((colour, band) =>
    tinted(colour, shape("polygon", { class: "band", points: [...edge(band + 1), ...edge(band).reverse()].join(" ") })));

  const at = pointer === null ? -1 : rows.length - 1 - Math.round((right - pointer) / perSecond);
  const cursor = rows[at] ? [shape("line", { class: "cursor", x1: x(at), x2: x(at), y1: top, y2: bottom })] : [];
  box.replaceChildren(shape("svg", {}, ...grid, ...times, ...bands, ...cursor));
  return rows[at] ? at : null;
}
