// What each page does once it has loaded. Markup comes only from the daemon's templates; all else is set as text.

import { guardForms, isSending } from "./forms.js";
import { listenToKeys } from "./keys.js";
import { follow, listenToEnd, load, refresh, tellTimes } from "./live.js";

/** A document waits for its turn to be converted, and a large file is read whole. */
const PREVIEW_PATIENCE_MS = 120000;

/** @param {string} id */
const byId = (id) => document.getElementById(id);

function followInbox() {
  return follow(1000, async () => {
    await refresh("/inbox");
    const count = document.querySelectorAll("#inbox li").length;
    document.title = `${count ? `(${count}) ` : ""}Inbox · sandboxd`;
  });
}

/**
 * A review is never rewritten under its reader: it says that it is out of date, and its buttons stop working.
 * @param {string} message
 */
function markStale(message) {
  const notice = byId("stale");
  if (!notice?.firstElementChild) return;
  notice.firstElementChild.textContent = message;
  notice.hidden = false;
  for (const button of document.querySelectorAll(".decide button")) button.setAttribute("disabled", "");
  // The key that led to approving now leads to the new review.
  notice.querySelector("a")?.setAttribute("data-key", "a");
}

/** @param {{ stream: string, spans: [string, string][], cut: boolean }} chunk */
function addOutput({ stream, spans, cut }) {
  const output = byId("output");
  if (!output) return;
  const wasAtEnd = output.scrollTop + output.clientHeight >= output.scrollHeight - 8;
  for (const [kind, textContent] of spans) {
    output.append(Object.assign(document.createElement("span"), { className: `${stream} ${kind}`, textContent }));
  }
  if (cut) byId("cut")?.removeAttribute("hidden");
  if (wasAtEnd) output.scrollTop = output.scrollHeight;
}

/** @param {DOMStringMap} shown What the call was when its page was made. */
function followCall(shown) {
  const path = `/calls/${shown.id}`;
  // A decision that decided nothing leaves the address of its form.
  if (location.pathname !== path) history.replaceState(null, "", path);
  const wanted = new URLSearchParams({ brief: "true" });
  let latest = { revision: Number(shown.revision), over: false };
  let refreshed = latest.revision;

  /** @param {string} data */
  function onOutput(data) {
    const chunk = JSON.parse(data);
    wanted.set(chunk.stream, chunk.next);
    addOutput(chunk);
  }
  /** @param {string} data */
  function onCall(data) {
    const { state, digest, revision, over } = JSON.parse(data);
    latest = { revision, over };
    if (isSending()) return;
    if (state === "pending" && digest !== shown.digest) markStale("The review has changed.");
    else if (shown.state === "pending" && state !== "pending") markStale("This call no longer waits for a decision.");
  }
  return follow(600, async () => {
    const handlers = { output: onOutput, call: onCall };
    const end = await listenToEnd(`${path}/events?${wanted}`, handlers).catch(async (error) => {
      // A stream does not say why it failed, and a page does.
      await load(`${path}/status`);
      throw error;
    });
    const isOver = latest.over && JSON.parse(end).complete;
    byId("output")?.classList.toggle("ended", isOver);
    if (latest.revision !== refreshed) await refresh(`${path}/status`);
    refreshed = latest.revision;
    return isOver;
  });
}

/** @param {HTMLDetailsElement} file */
async function openPreview(file) {
  const source = file.dataset.source;
  if (!file.open || !source || file.ariaBusy === "true") return;
  file.querySelector(".failure")?.remove();
  file.ariaBusy = "true";
  try {
    file.firstElementChild?.after(...(await load(source, PREVIEW_PATIENCE_MS)).body.childNodes);
    delete file.dataset.source;
  } catch (error) {
    const textContent = `It cannot be shown: ${error instanceof Error ? error.message : error}.`;
    const className = "note strong failure";
    file.firstElementChild?.after(Object.assign(document.createElement("p"), { className, textContent }));
  }
  file.ariaBusy = "false";
}

guardForms();
listenToKeys();
tellTimes();
setInterval(tellTimes, 1000);
for (const file of document.querySelectorAll("details")) {
  file.addEventListener("toggle", () => openPreview(file));
  openPreview(file);
}
const call = byId("call");
if (call) followCall(call.dataset);
else if (byId("inbox")) followInbox();
else if (document.querySelector("[data-live]")) follow(2000, () => refresh(location.href));
