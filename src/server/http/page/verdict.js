// The top of the page: what is wrong now, what was, and why the server cannot be asked.

import { badge, duration, element, identified } from "./draw.js";

/** @typedef {Record<string, any>} Json */

/** The colour and the label of each tone. @type {Record<string, string[]>} */
const TONES = { held: ["warn", "good", "held off"], warn: ["warn", "warn", "worth a look"], bad: ["bad", "bad", "needs attention"] };

/** Long counts in the server's sentences, with separators. A port is no count. @type {(text: string) => string} */
const grouped = (text) => text.replace(/(?<!:)\b\d{4,}\b/g, (digits) => Number(digits).toLocaleString("en"));

/** @type {(colour: string, heading: (Node | string)[], ...lines: (Node | string | null | false)[]) => HTMLElement} */
const card = (colour, heading, ...lines) =>
  element("div", `finding ${colour}`, element("h2", "", ...heading), element("div", "", ...lines));

/** @type {(incident: Json) => (Node | string)[]} */
function heading({ finding, pattern, prefixes }) {
  const places = prefixes.slice(0, 3).flatMap((prefix, at) => [at ? ", " : " on ", element("code", "", `${prefix}*`)]);
  const isTraffic = ["penetration", "breakdown", "avalanche"].includes(pattern);
  return [finding.title, ...places, prefixes.length > 3 && ` and ${prefixes.length - 3} more`, isTraffic && !prefixes.length && " outside namespaces"];
}

/** @type {(finding: Json) => HTMLElement | null} */
const cause = (finding) => finding.cause && element("p", "cause", element("code", "", finding.cause));

/** @type {(overview: Json) => HTMLElement[]} */
export function verdict({ findings, served }) {
  const cards = findings.filter((it) => it.is_current).sort((a, b) => (b.finding.tone === "bad") - (a.finding.tone === "bad")).map((it) => {
    const [colour, labelColour, label] = TONES[it.finding.tone];
    return identified(it.id, card(colour, [element("span", "", ...heading(it)), badge(labelColour, label)],
      element("p", "", grouped(it.finding.text), " ", element("span", "soft", it.finding.advice)), cause(it.finding)));
  });
  if (cards.length) return cards;
  return [served.now.commands
    ? card("good", ["All calm"], "Clients get their answers promptly, and nothing looks like a flood.")
    : card("idle", ["No traffic"], "No client has sent a command in the last seconds, and nothing is known to be wrong.")];
}

/** Those that have ended, each at its worst. @type {(overview: Json) => HTMLElement[]} */
export const incidents = ({ findings }) =>
  findings.filter((it) => !it.is_current).sort((a, b) => a.seconds_ago - b.seconds_ago).map((it) =>
    identified(it.id, element("li", TONES[it.finding.tone][0],
      element("small", "", `${duration(it.seconds_ago)} ago, for ${duration(Math.max(it.seconds, 1))}`),
      element("div", "", element("b", "", ...heading(it)), element("p", "", `At its worst: ${grouped(it.finding.text)}`), cause(it.finding)))));

/** A label for the badge, and a card. @type {(error: Error & { status?: number }) => [string, HTMLElement]} */
export function outage(error) {
  const [label, title, text] =
    error.status === 401 ? ["not logged in", "The name or password was refused", "It is wrong, or has been changed. Reload the page to log in again."]
    : error.status === 403 ? ["not allowed", "The server does not let you in", `It says: ${error.message}`]
    : error.status ? ["not ready", "The server is not ready", `It says: ${error.message}`]
    : error.name === "TimeoutError" ? ["no answer", "The server does not answer", "It may be frozen or overloaded, or the network is losing packets."]
    : ["unreachable", "The server cannot be reached", "It has stopped, or the network to it is down. This page keeps trying."];
  return [label, card("bad", [title], text, " What is below is out of date.")];
}
