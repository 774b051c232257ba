// Keeps pages live and adds keyboard shortcuts. Markup comes only from the daemon's templates; all else is set as text.

/** @param {string} id */
const byId = (id) => document.getElementById(id);

/** The daemon's clock decides when a review expires. */
const skew = Date.parse(document.body.dataset.now ?? "") - Date.now();

/** @param {number} seconds */
function spell(seconds) {
  if (seconds >= 86400) return `${Math.floor(seconds / 86400)} d`;
  if (seconds >= 3600) return `${Math.floor(seconds / 3600)} h`;
  return seconds >= 60 ? `${Math.floor(seconds / 60)} min` : `${seconds} s`;
}

function tellTimes() {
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

/** @param {string} path */
async function load(path) {
  const response = await fetch(path);
  if (response.redirected) {
    location.reload();
    throw new Error("You are signed out.");
  }
  const page = new DOMParser().parseFromString(await response.text(), "text/html");
  if (!response.ok) throw new Error(page.querySelector("[role=alert]")?.textContent ?? response.statusText);
  return page;
}

/**
 * Replaces an element's content, and keeps the focus where it was.
 * @param {HTMLElement | null} element
 * @param {HTMLElement | null} source
 */
function fill(element, source) {
  if (!element || !source) return;
  const focused = element.contains(document.activeElement) ? document.activeElement?.id : undefined;
  element.replaceChildren(...source.childNodes);
  element.hidden = source.hidden;
  if (focused) byId(focused)?.focus({ preventScroll: true });
  tellTimes();
}

/**
 * Runs `work` now, or once more after the run in progress, so that an older answer never replaces a newer one.
 * @param {() => Promise<void>} work
 */
function inTurn(work) {
  let [last, waiting] = [Promise.resolve(), false];
  return () => {
    if (waiting) return;
    waiting = true;
    last = last.then(() => {
      waiting = false;
      return work().catch(console.warn);
    });
  };
}

/** @param {HTMLElement} inbox */
function followInbox(inbox) {
  const refresh = inTurn(async () => {
    fill(inbox, (await load("/inbox")).body);
    const count = inbox.querySelectorAll("li").length;
    document.title = `${count ? `(${count}) ` : ""}Inbox · sandboxd`;
  });
  /** @param {string} text @param {string} tone */
  const say = (text, tone) => Object.assign(byId("liveness") ?? {}, { textContent: text, className: `tag ${tone}` });
  const events = new EventSource("/inbox/events");
  events.onmessage = refresh;
  events.onopen = () => say("live", "good");
  events.onerror = () => {
    events.close();
    say("reconnecting", "warn");
    refresh();
    setTimeout(followInbox, 2000, inbox);
  };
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

/**
 * Only while the tab is in view, since a browser has few connections to share between its tabs.
 * @param {HTMLElement} call
 */
function followCall(call) {
  const path = `/calls/${call.dataset.id}`;
  const refresh = inTurn(async () => {
    const page = await load(path);
    for (const id of ["summary", "result"]) fill(byId(id), page.getElementById(id));
  });
  /** @type {EventSource | undefined} */
  let events;
  let [isOver, isDeciding] = [false, false];
  function connect() {
    events?.close();
    if (document.hidden || isOver) return;
    events = new EventSource(`${path}/events`);
    events.onopen = () => byId("output")?.replaceChildren();
    events.onerror = refresh;
    events.addEventListener("output", (event) => addOutput(JSON.parse(event.data)));
    events.addEventListener("call", (event) => {
      const { state, digest } = JSON.parse(event.data);
      isOver = state === "finished";
      if (isOver) events?.close();
      if (isDeciding) return;
      if (state === "pending" && digest !== call.dataset.digest) markStale("The review has changed.");
      else if (call.dataset.state === "pending" && state !== "pending")
        markStale("This call no longer waits for a decision.");
      if (call.dataset.state !== "finished" && state !== "pending") refresh();
    });
  }
  // A second click would be told that the first had already decided.
  call.addEventListener("submit", (event) => {
    if (isDeciding) event.preventDefault();
    isDeciding = true;
    setTimeout(() => {
      isDeciding = false;
    }, 5000);
  });
  // A decision that decided nothing leaves the address of its form.
  if (location.pathname !== path) history.replaceState(null, "", path);
  document.addEventListener("visibilitychange", connect);
  connect();
}

/** @param {HTMLDetailsElement} file */
async function openPreview(file) {
  const source = file.dataset.source;
  if (!file.open || !source) return;
  delete file.dataset.source;
  const preview = await load(source).then(
    (page) => [...page.body.childNodes],
    (error) => [Object.assign(document.createElement("p"), { className: "note strong", textContent: error.message })],
  );
  file.firstElementChild?.after(...preview);
}

/**
 * A shortcut moves the focus, or follows a link. None decides by itself.
 * @param {KeyboardEvent} event
 */
function onKey(event) {
  const active = /** @type {HTMLElement} */ (document.activeElement);
  if (event.key === "Escape") active.blur();
  if (event.ctrlKey || event.metaKey || event.altKey || active.matches("input, select")) return;
  const rows = /** @type {HTMLElement[]} */ ([...document.querySelectorAll("[data-row]")]);
  const step = Number(event.key === "j") - Number(event.key === "k");
  const key = CSS.escape(event.key);
  const target = step
    ? rows[Math.max(0, rows.indexOf(active) + step)]
    : document.querySelector(`[data-key="${key}"], [data-go="${key}"]`);
  if (!(target instanceof HTMLElement)) return;
  event.preventDefault();
  if (target.dataset.go) target.click();
  else target.focus();
}

const [inbox, call, use] = ["inbox", "call", "use"].map(byId);
if (inbox) followInbox(inbox);
if (call) followCall(call);
if (use) {
  const refresh = inTurn(async () => fill(use, (await load(location.href)).getElementById("use")));
  setInterval(() => document.hidden || refresh(), 3000);
}
for (const file of document.querySelectorAll("details")) file.addEventListener("toggle", () => openPreview(file));
document.addEventListener("keydown", onKey);
tellTimes();
setInterval(tellTimes, 1000);
