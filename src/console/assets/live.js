// Keeps pages live. Every page asks again at intervals, and holds no connection meanwhile: a browser has only six for
// all its tabs, and a failure of any kind is then mended by the next turn.

import { holdButtons } from "./forms.js";

const PATIENCE_MS = 15000;
const HIDDEN_INTERVAL_MS = 5000;

/** The daemon's clock decides when a review expires. */
const skew = Date.parse(document.body.dataset.now ?? "") - Date.now();

/** What the daemon last sent for each live part, so that one which has not changed is left alone. */
const sent = new Map([...document.querySelectorAll("[data-live]")].map((part) => [part.id, part.outerHTML]));

/** An answer that asking again will not change. */
class Refusal extends Error {}

/** @param {number} seconds */
function spell(seconds) {
  if (seconds >= 86400) return `${Math.floor(seconds / 86400)} d`;
  if (seconds >= 3600) return `${Math.floor(seconds / 3600)} h`;
  return seconds >= 60 ? `${Math.floor(seconds / 60)} min` : `${seconds} s`;
}

export function tellTimes() {
  for (const time of document.querySelectorAll("time")) {
    const ahead = Math.round((Date.parse(time.dateTime) - Date.now() - skew) / 1000);
    let text = ahead > -5 ? "just now" : `${spell(-ahead)} ago`;
    if (time.dataset.as === "left") {
      text = ahead > 0 ? `${spell(ahead)} left` : "expired";
      time.classList.toggle("urgent", ahead < 120);
    }
    if (time.textContent !== text) time.textContent = text;
  }
}

/**
 * @param {string} path
 * @param {number} patience
 */
export async function load(path, patience = PATIENCE_MS) {
  const response = await fetch(path, { signal: AbortSignal.timeout(patience) });
  if (response.redirected) {
    location.reload();
    throw new Refusal("You are signed out");
  }
  const page = new DOMParser().parseFromString(await response.text(), "text/html");
  if (response.ok) return page;
  const cause = page.querySelector("[role=alert]")?.textContent;
  throw cause && response.status < 500 ? new Refusal(cause) : new Error(cause ?? `The answer was ${response.status}`);
}

/**
 * Replaces each live part that has changed, and keeps the focus where it was.
 * @param {string} path
 */
export async function refresh(path) {
  for (const part of (await load(path)).querySelectorAll("[data-live]")) {
    if (sent.get(part.id) === part.outerHTML) continue;
    sent.set(part.id, part.outerHTML);
    const focused = document.activeElement?.id;
    document.getElementById(part.id)?.replaceWith(part);
    if (focused) document.getElementById(focused)?.focus({ preventScroll: true });
    if (part.querySelector("[data-held]")) holdButtons(part);
  }
  tellTimes();
}

/** @param {string} problem It is empty while all is well. */
function report(problem) {
  Object.assign(document.getElementById("offline") ?? {}, { hidden: !problem, textContent: problem });
  const [textContent, tone] = problem ? ["out of touch", "bad"] : ["live", "good"];
  Object.assign(document.getElementById("liveness") ?? {}, { textContent, className: `tag ${tone}` });
}

/**
 * Waits, but no longer than until the tab comes into view.
 * @param {number} interval
 */
function pause(interval) {
  const over = AbortSignal.timeout(document.hidden ? HIDDEN_INTERVAL_MS : interval);
  return new Promise((resolve) => {
    over.addEventListener("abort", resolve);
    document.addEventListener("visibilitychange", resolve, { signal: over });
  });
}

/**
 * Takes turns until one returns true, or the daemon says that the page's subject is gone.
 * @param {number} interval
 * @param {() => Promise<boolean | void>} turn
 */
export async function follow(interval, turn) {
  let lastHeard = new Date();
  for (; ; await pause(interval)) {
    try {
      const isOver = await turn();
      lastHeard = new Date();
      report("");
      if (isOver) return;
    } catch (error) {
      if (!(error instanceof Refusal)) {
        report(`Out of touch since ${lastHeard.toLocaleTimeString()}, so this page may be out of date. Trying again.`);
        continue;
      }
      report(`This page is out of date: ${error.message}.`);
      Object.assign(document.getElementById("status") ?? {}, { textContent: "gone", className: "tag plain" });
      for (const card of document.querySelectorAll(".card[data-live]")) card.remove();
      return;
    }
  }
}

/**
 * Listens to a stream of events, and resolves to the data of its event `end`.
 * @param {string} path
 * @param {Record<string, (data: string) => void>} handlers
 * @returns {Promise<string>}
 */
export function listenToEnd(path, handlers) {
  const events = new EventSource(path);
  return new Promise((resolve, reject) => {
    for (const [name, handle] of Object.entries({ ...handlers, end: resolve })) {
      events.addEventListener(name, (event) => handle(event.data));
    }
    events.onerror = reject;
    setTimeout(reject, PATIENCE_MS);
  }).finally(() => events.close());
}
