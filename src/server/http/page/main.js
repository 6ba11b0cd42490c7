// Asks the server for its overview each second, and shows it. `api.rs` makes what is read here.

import { bar, bytes, count, duration, element, millis, percent, smallPercent, sparkline, stack, tinted } from "./draw.js";

/** @typedef {Record<string, any>} Json */

const POLL_MILLIS = 1000;
const PATIENCE_MILLIS = 8000;

/** @type {(id: string) => HTMLElement} */
const byId = (id) => document.getElementById(id);

/** `null_entry` as `Null entry`. @type {(name: string) => string} */
const title = (name) => name[0].toUpperCase() + name.slice(1).replace("_", " ");

/** Long numbers in the server's sentences, with separators. @type {(text: string) => string} */
const grouped = (text) => text.replace(/\b\d{4,}\b/g, (digits) => Number(digits).toLocaleString("en"));

/** What each layer of the funnel means. @type {Record<string, string>} */
const MEANINGS = {
  memory: "The key was in memory",
  validation: "The id cannot exist",
  filter: "The filter knows that there is no such key",
  null_entry: "A recent load found nothing",
  shared_load: "It waited for another reader's load",
  disk: "It was read from the store",
  source: "The source was asked",
  shed: "The load was refused, to spare the source",
};

/** @type {(tone: string, text: string) => HTMLElement} */
const badge = (tone, text) => element("span", `badge ${tone}`, text);

/** @type {Json | null} */
let latest = null;
/** The pointer's x on the chart. @type {number | null} */
let pointer = null;

/** @type {(path: string, query: string | Record<string, string>) => Promise<any>} */
async function ask(path, query) {
  // Not relative to the page's own address, which fetch refuses if it holds a password.
  const url = new URL(`api/${path}?${new URLSearchParams(query)}`, location.origin + location.pathname);
  const response = await fetch(url, { signal: AbortSignal.timeout(PATIENCE_MILLIS) });
  if (!response.ok) throw new Error((await response.text()) || response.statusText);
  return response.json();
}

/** Leaves alone what has not changed, or is being selected or reached by the keyboard.
 * @type {(id: string, children: Node[]) => void} */
function fill(id, children) {
  const [box, selection] = [byId(id), getSelection()];
  const isSame = box.childNodes.length === children.length && children.every((child, at) => child.isEqualNode(box.childNodes[at]));
  const isInUse = box.querySelector(":focus-visible, button:active") || (!selection.isCollapsed && box.contains(selection.anchorNode));
  if (!isSame && !isInUse) box.replaceChildren(...children);
}

/** @type {(overview: Json) => void} */
function showVerdict({ findings, disk, link_up }) {
  const card = (tone, heading, text) => element("div", `finding ${tone}`, element("h2", "", ...heading), element("p", "", text));
  const place = (prefix) => (prefix === null ? "outside namespaces" : element("code", "", `${prefix}*`));
  const cards = findings.filter((it) => it.seconds_ago === 0).map(({ pattern, prefix, finding: { held, text } }) =>
    card(held ? "warn" : "bad", [
      element("span", "", `This looks like cache ${pattern} `, prefix !== null && "on ", place(prefix)),
      held ? badge("good", "held off") : badge("bad", "needs attention"),
    ], grouped(text)));
  if (disk?.damaged) cards.push(card("bad", ["The store is damaged"], "INFO persistence and the log say where."));
  if (disk?.refuses_writes) cards.push(card("bad", ["Writes are refused"], "INFO persistence and the log say why."));
  if (link_up === false) cards.push(card("bad", ["The primary is out of reach"], "This replica's data may be old."));
  document.title = cards.length ? "(!) Seawall" : "Seawall";
  if (!cards.length) cards.push(card("good", ["All calm"], "No sign of penetration, breakdown or avalanche."));
  const past = findings.filter((it) => it.seconds_ago > 0).sort((a, b) => a.seconds_ago - b.seconds_ago).slice(0, 3);
  fill("verdict", [...cards, ...past.map((it) =>
    element("p", "", element("b", "", `${title(it.pattern)} `, it.prefix !== null && "on ", place(it.prefix),
      `, ${duration(it.seconds_ago)} ago. `), grouped(it.finding.text)))]);
}

/** @type {(overview: Json) => void} */
function showTiles({ now, ticks, memory, disk }) {
  const tile = (name, value, ...rest) => element("div", "card tile", element("h2", "", name), element("strong", "", value), ...rest);
  const trend = (name, field, format, colour, top) =>
    tile(name, format(now[field]), sparkline(colour, ticks.map((tick) => tick[field]), top));
  const gauge = (name, colour, used, share, note) =>
    tile(name, bytes(used), share !== null && bar([[colour, share]]), element("small", "", note));
  fill("tiles", [
    trend("Reads a second", "reads", count, "accent"),
    trend("Hit ratio", "hit_ratio", percent, "good", 1),
    trend("Source loads a second", "loads", count, "source"),
    trend("Source latency", "latency", millis, "source"),
    gauge("Memory", "memory", memory.used, memory.used / memory.limit, `of ${bytes(memory.limit)}`),
    disk
      ? gauge("Disk", "disk", disk.used, disk.share, disk.share === null ? "no limit" : `${percent(disk.share)} of maxdisk is live`)
      : tile("Disk", "–", element("small", "", "memory-only")),
  ]);
}

/** Each as a share of their sum. @type {(answers: number[]) => number[]} */
function shares(answers) {
  const total = answers.reduce((sum, value) => sum + value, 0);
  return answers.map((value) => (total ? value / total : 0));
}

/** The chart, and the funnel of the moment that the pointer is over, or else of now. */
function showLayers() {
  if (!latest) return;
  const { layers, ticks, now } = latest;
  const at = stack(byId("chart"), layers, ticks.map((tick) => tick.answers), pointer);
  const { answers } = ticks[at] ?? now;
  byId("moment").textContent = at === null ? "last 5 seconds" : `${ticks.length - at} s ago`;
  const parts = shares(answers);
  fill("funnel", layers.map((layer, index) => {
    const passedOn = parts.slice(index + 1).reduce((sum, share) => sum + share, 0);
    return element("li", answers[index] ? "" : "idle",
      Object.assign(element("span", "", tinted(layer, element("i", "dot")), title(layer)), { title: MEANINGS[layer] }),
      bar([[layer, parts[index]], ["line", passedOn >= 0.01 ? passedOn : 0]]),
      element("span", "", `${count(answers[index])}/s`),
      element("small", "", percent(parts[index])));
  }));
}

/** @type {(source: Json | null) => (Node | string | false)[][]} */
function filterAndSource(source) {
  if (!source) return [["–"], [element("span", "soft", "built-in")]];
  const { filter, breaker, feed, name, problem } = source;
  const measures = filter && `${percent(filter.fill)} full, ${smallPercent(filter.false_positives)} get past`;
  return [
    filter ? [filter.answers ? badge("good", "rejecting") : badge("", "advisory"), element("small", "", measures)] : ["–"],
    [
      name && element("span", "", name),
      breaker !== "closed" && badge(breaker === "open" ? "bad" : "warn", `breaker ${breaker}`),
      feed === "none" ? badge("", "no feed") : badge({ live: "good", broken: "bad" }[feed] ?? "warn", `feed ${feed}`),
      problem && element("p", "", problem),
    ],
  ];
}

/** @type {(overview: Json) => void} */
function showNamespaces({ namespaces, layers }) {
  const name = ({ prefix, db }) => (db === null ? "Other keys" : `${prefix}*${db ? ` in db ${db}` : ""}`);
  const sorted = namespaces.toSorted((a, b) => (a.db === null) - (b.db === null));
  fill("namespaces", sorted.map((it) => element("tr", "",
    element("td", "", element(it.db === null ? "span" : "code", "", name(it))),
    element("td", "", bar(shares(it.now.answers).map((share, at) => [layers[at], share]))),
    ...[count(it.now.reads), percent(it.now.hit_ratio), count(it.now.loads), millis(it.now.latency), bytes(it.memory), count(it.null_entries)]
      .map((text) => element("td", "number", text)),
    ...filterAndSource(it.source).map((cell) => element("td", "", ...cell)))));

  const query = ({ prefix, db }) => new URLSearchParams(db === null ? { prefix } : { prefix, db });
  const chosen = byId("focus").value;
  fill("focus", [new Option("All keys", ""), ...sorted.map((it) => new Option(name(it), query(it)))]);
  byId("focus").selectedIndex = Math.max(0, [...byId("focus").options].findIndex((option) => option.value === chosen));
}

/** @type {(id: string, keys: Json[] | null) => void} */
function showKeys(id, keys) {
  const rows = (keys ?? []).map(({ db, key, cut, rate }) => {
    const button = element("button", "", element("code", "", key, cut && "…"), db > 0 && element("span", "", `db ${db}`),
      element("span", "", rate === null ? "example" : rate < 0.1 ? "<0.1/s" : `${count(rate)}/s`));
    button.style.setProperty("--share", `${(100 * rate) / (keys[0].rate ?? 1)}%`);
    Object.assign(button, { title: key, disabled: cut }).addEventListener("click", () => {
      [byId("key").value, byId("db").value] = [key, db];
      byId("explain").requestSubmit();
    });
    return element("li", "", button);
  });
  fill(id, rows.length ? rows : [element("li", "empty", keys ? "None lately." : "Listing keys needs the permission for SCAN.")]);
}

/** @type {(event: SubmitEvent) => Promise<void>} */
async function explain(event) {
  event.preventDefault();
  try {
    const said = await ask("explain", { key: byId("key").value, db: byId("db").value });
    const [, answeredBy] = said.pop();
    byId("explanation").replaceChildren(element("ol", "", ...said.map(([layer, text]) =>
      element("li", layer === answeredBy ? "answers" : "", element("span", "", title(layer)), element("span", "", text)))));
  } catch (error) {
    byId("explanation").replaceChildren(element("p", "bad", error.message));
  }
}

/** @type {(overview: Json) => void} */
function show(overview) {
  latest = overview;
  const { version, link_up, uptime, clients, resident_keys } = overview;
  byId("about").textContent = [version, link_up === null ? "primary" : "replica", `up ${duration(uptime)}`,
    `${count(clients)} ${clients === 1 ? "client" : "clients"}`, `${count(resident_keys)} keys in memory`].join(" · ");
  [showVerdict, showTiles, showLayers, showNamespaces].forEach((part) => part(overview));
  ["hottest", "most_missed"].forEach((id) => showKeys(id, overview[id]));
}

async function refresh() {
  const overview = await ask("overview", byId("focus").value).catch((error) => error);
  const failed = overview instanceof Error;
  Object.assign(byId("link"), failed
    ? { className: "badge bad", textContent: "no answer", title: overview.message }
    : { className: "badge good", textContent: "live", title: "" });
  document.querySelector("main").classList.toggle("stale", failed);
  if (!failed) show(overview);
}

/** @type {(x: number | null) => void} */
function point(x) {
  pointer = x;
  showLayers();
}

byId("explain").addEventListener("submit", explain);
byId("focus").addEventListener("change", refresh);
byId("chart").addEventListener("pointermove", (event) => point(event.clientX - event.currentTarget.getBoundingClientRect().x));
byId("chart").addEventListener("pointerleave", () => point(null));
new ResizeObserver(showLayers).observe(byId("chart"));

for (;;) {
  if (!document.hidden) await refresh();
  await new Promise((resolve) => setTimeout(resolve, POLL_MILLIS));
}
