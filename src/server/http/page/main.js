// Asks the server for its overview each second, and shows it. `api.rs` makes what is read here.

import { badge, bar, bytes, count, duration, element, identified, millis, percent, smallPercent, sparkline, stack, strip, tinted } from "./draw.js";
import { morph } from "./morph.js";
import { incidents, outage, verdict } from "./verdict.js";

/** @typedef {Record<string, any>} Json */

const POLL_MILLIS = 1000;
const PATIENCE_MILLIS = 4000;
const SLOTS = 16384;

/** @type {(id: string) => HTMLElement} */
const byId = (id) => document.getElementById(id);

/** `null_entry` as `Null entry`. @type {(name: string) => string} */
const title = (name) => name[0].toUpperCase() + name.slice(1).replace("_", " ");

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

/** @type {Json | null} */
let latest = null;
/** The pointer's x on the chart. @type {number | null} */
let pointer = null;

/** @type {(path: string, query: string | Record<string, string>) => Promise<any>} */
async function ask(path, query) {
  // Not relative to the page's own address, which fetch refuses if it holds a password.
  const url = new URL(`api/${path}?${new URLSearchParams(query)}`, location.origin + location.pathname);
  const response = await fetch(url, { headers: { "x-requested-with": "page" }, signal: AbortSignal.timeout(PATIENCE_MILLIS) });
  if (!response.ok) throw Object.assign(new Error((await response.text()) || response.statusText), { status: response.status });
  return response.json();
}

/** @type {(id: string, children: Node[]) => void} */
const fill = (id, children) => morph(byId(id), children);

/** @type {(overview: Json) => void} */
function showVerdict(overview) {
  document.title = overview.findings.some((it) => it.is_current) ? "(!) Seawall" : "Seawall";
  fill("verdict", verdict(overview));
  const past = incidents(overview);
  fill("incidents", past);
  byId("history").hidden = !past.length;
}

/** @type {(overview: Json) => void} */
function showGuide({ connect: { port, tls_port, socket }, needs_password, namespaces, is_unused, cluster }) {
  const host = location.hostname.replace(/[[\]]/g, "");
  const place = port ? `-h ${host} -p ${port}` : tls_port ? `--tls -h ${host} -p ${tls_port}` : `-s ${socket}`;
  const login = needs_password ? "USER:PASSWORD@" : "";
  const url = port || tls_port ? `redis${port ? "" : "s"}://${login}${location.hostname}:${port || tls_port}` : `unix://${login}${socket}`;
  fill("cli", [new Text(`redis-cli ${cluster ? "-c " : ""}${place}${needs_password ? " --askpass" : ""}`)]);
  fill("url", [new Text(url)]);
  byId("unshielded").hidden = namespaces.some((it) => it.source);
  if (!latest) byId("guide").open = is_unused;
}

/** @type {(overview: Json) => void} */
function showTiles(overview) {
  const { served, memory, disk, keys, resident_keys } = overview;
  const tile = (name, value, ...rest) => element("div", "card tile", element("h2", "", name), element("strong", "", value), ...rest);
  const trend = ({ now, ticks }, name, field, format, colour, top) =>
    tile(name, format(now[field]), sparkline(colour, ticks.map((tick) => tick[field]), top));
  const gauge = (name, colour, used, share, note) =>
    tile(name, bytes(used), share !== null && bar([[colour, share]]), element("small", "", note));
  fill("tiles", [
    trend(overview, "Reads a second", "reads", count, "accent"),
    trend(served, "Writes a second", "writes", count, "accent"),
    trend(served, "Errors a second", "errors", count, "bad"),
    trend(served, "Command latency, p99", "latency", millis, "accent"),
    trend(overview, "Hit ratio", "hit_ratio", percent, "good", 1),
    trend(overview, "Source loads a second", "loads", count, "source"),
    trend(overview, "Source latency", "latency", millis, "source"),
    tile("Keys", count(keys), disk && bar([["memory", resident_keys / keys]]),
      element("small", "", resident_keys < keys ? `${count(resident_keys)} in memory, the rest on disk` : keys ? "all in memory" : "none yet")),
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
  const { filter, breaker, feed, name, problem, is_failing } = source;
  const measures = filter && `${percent(filter.fill)} full, ${smallPercent(filter.false_positives)} get past`;
  return [
    filter ? [filter.answers ? badge("good", "rejecting") : badge("", "advisory"), element("small", "", measures)] : ["–"],
    [
      name && element("span", "", name),
      is_failing && badge("bad", "failing"),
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
  fill("namespaces", sorted.map((it) => identified(name(it), element("tr", "",
    element("td", "", element(it.db === null ? "span" : "code", "", name(it))),
    element("td", "", bar(shares(it.now.answers).map((share, at) => [layers[at], share]))),
    ...[count(it.now.reads), percent(it.now.hit_ratio), count(it.now.loads), millis(it.now.latency), bytes(it.memory), count(it.null_entries)]
      .map((text) => element("td", "number", text)),
    ...filterAndSource(it.source).map((cell) => element("td", "", ...cell))))));

  const query = ({ prefix, db }) => new URLSearchParams(db === null ? { prefix } : { prefix, db });
  const chosen = byId("focus").value;
  fill("focus", [new Option("All keys", ""), ...sorted.map((it) => new Option(name(it), query(it)))]);
  byId("focus").selectedIndex = Math.max(0, [...byId("focus").options].findIndex((option) => option.value === chosen));
}

/** @type {(overview: Json) => void} */
function showReplication({ topology: { primary, replicas } }) {
  const row = (role, address, state, note) =>
    identified(address, element("li", "", element("span", "", `${role} `, element("code", "", address)), state, element("span", "soft", note)));
  const rows = Object.entries(replicas).map(([address, { phase, bytes_behind, seconds_behind }]) =>
    phase === "following"
      ? row("Replica", address, badge(seconds_behind < 5 ? "good" : "warn", "following"), `${bytes(bytes_behind)} and ${seconds_behind} s behind`)
      : row("Replica", address, badge("warn", phase === "gone" ? "has left" : "taking a full copy"), ""));
  if (primary) {
    const state = primary.is_up ? badge("good", "link up") : primary.is_copying ? badge("warn", "sending a full copy") : badge("bad", "link down");
    rows.unshift(row("Primary", primary.address, state, primary.is_up && `heard ${primary.silent_seconds} s ago`));
  }
  fill("replicas", rows);
  byId("replication").hidden = !rows.length;
}

/** @type {(member: Json) => HTMLElement} */
function memberRow({ id, address, is_self, is_primary, is_up, is_successor, slots, ranges }) {
  const state = !is_up ? badge("bad", "down") : is_primary ? badge("good", "up") : is_successor ? badge("good", "can take over") : badge("warn", "catching up");
  const listed = ranges.map(([first, last]) => (first === last ? first : `${first}–${last}`)).join(", ");
  return identified(id, element("li", is_primary ? "" : "replica",
    Object.assign(element("span", "", is_primary ? "Primary " : "Replica ", element("code", "", address), is_self && element("small", "", " this node")), { title: id }),
    element("span", "", state),
    is_primary && Object.assign(strip(is_up ? "accent" : "bad", ranges, SLOTS), { title: listed }),
    is_primary && element("span", "soft", `${slots.toLocaleString("en")} slots`)));
}

/** @type {(move: Json) => HTMLElement} */
function moveRow({ id, from, to, slots, progress }) {
  const [keys, expected] = progress ?? [0, 0];
  return identified(id, element("li", "",
    element("span", "", `Moving ${slots.toLocaleString("en")} slots from `, element("code", "", from), " to ", element("code", "", to)),
    bar([["source", Math.min(keys / expected, 1)]]),
    element("span", "soft", progress ? `${count(keys)} of about ${count(Math.max(keys, expected))} keys` : "waiting")));
}

/** @type {(overview: Json) => void} */
function showCluster({ cluster }) {
  byId("cluster").hidden = !cluster;
  if (!cluster) return;
  const { members, moves, epoch, etcd_is_up } = cluster;
  fill("cluster_state", etcd_is_up === null ? [new Text("emulated by this one server")] : [
    new Text(`${members.length} ${members.length === 1 ? "node" : "nodes"}, epoch ${epoch} `),
    etcd_is_up ? badge("good", "etcd answers") : badge("bad", "etcd does not answer"),
  ]);
  fill("moves", moves.map(moveRow));
  fill("nodes", members.map(memberRow));
}

/** @type {(id: string, keys: Json[] | null) => void} */
function showKeys(id, keys) {
  const rows = (keys ?? []).map(({ db, key, cut, rate }) => {
    const button = element("button", "", element("code", "", key, cut && "…"), db > 0 && element("span", "", `db ${db}`),
      element("span", "", rate === null ? "example" : rate < 0.1 ? "<0.1/s" : `${count(rate)}/s`));
    button.style.setProperty("--share", `${(100 * rate) / (keys[0].rate ?? 1)}%`);
    Object.assign(button, { title: key, disabled: cut });
    Object.assign(button.dataset, { key, db });
    return identified(`${db} ${key}`, element("li", "", button));
  });
  fill(id, rows.length ? rows : [element("li", "empty", keys ? "None lately." : "Listing keys needs the permission for SCAN.")]);
}

/** @type {(event: MouseEvent) => void} */
function pickKey(event) {
  const picked = event.target.closest("button")?.dataset;
  if (!picked) return;
  [byId("key").value, byId("db").value] = [picked.key, picked.db];
  byId("explain").requestSubmit();
}

/** @type {(event: SubmitEvent) => Promise<void>} */
async function explain(event) {
  event.preventDefault();
  try {
    const { conclusion, layers: said } = await ask("explain", { key: byId("key").value, db: byId("db").value });
    const [, answeredBy] = said.pop();
    byId("explanation").replaceChildren(element("p", "conclusion", conclusion), element("ol", "", ...said.map(([layer, text]) =>
      element("li", layer === answeredBy ? "answers" : "", element("span", "", title(layer)), element("span", "", text)))));
  } catch (error) {
    byId("explanation").replaceChildren(element("p", "bad", error.status ? error.message : "The server did not answer."));
  }
}

/** @type {(overview: Json) => void} */
function show(overview) {
  showGuide(overview);
  latest = overview;
  const { version, topology, uptime, clients } = overview;
  fill("about", [version, topology.primary ? "replica" : "primary", `up ${duration(uptime)}`,
    `${count(clients)} ${clients === 1 ? "client" : "clients"}`].map((text, at) => new Text(at ? ` · ${text}` : text)));
  [showVerdict, showTiles, showLayers, showNamespaces, showCluster, showReplication].forEach((part) => part(overview));
  ["hottest", "most_missed"].forEach((id) => showKeys(id, overview[id]));
}

/** Says whether asking again could help. @type {() => Promise<boolean>} */
async function refresh() {
  const overview = await ask("overview", byId("focus").value).catch((error) => error);
  const failed = overview instanceof Error;
  const [label, card] = failed ? outage(overview) : ["live"];
  byId("link").className = `badge ${failed ? "bad" : "good"}`;
  fill("link", [new Text(label)]);
  document.querySelector("main").classList.toggle("stale", failed);
  if (failed) {
    document.title = "(!) Seawall";
    fill("verdict", [card]);
  } else show(overview);
  // Each try with a wrong password would go to ACL LOG.
  return overview.status !== 401;
}

/** @type {(x: number | null) => void} */
function point(x) {
  pointer = x;
  showLayers();
}

byId("explain").addEventListener("submit", explain);
["hottest", "most_missed"].forEach((id) => byId(id).addEventListener("click", pickKey));
byId("focus").addEventListener("change", refresh);
byId("chart").addEventListener("pointermove", (event) => point(event.clientX - event.currentTarget.getBoundingClientRect().x));
byId("chart").addEventListener("pointerleave", () => point(null));
new ResizeObserver(showLayers).observe(byId("chart"));

// A hidden tab asks too, as often as the browser lets it, so that its title stays true.
while (await refresh()) {
  await new Promise((resolve) => setTimeout(resolve, POLL_MILLIS));
}
