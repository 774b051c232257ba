// Keeps a form from being sent by accident, or twice.
//
// A button that changes something arrives disabled and marked `data-held`. It is released once it has been in view for a
// moment in which nobody has tried to press it, so a tap or a key that was meant for the page before does nothing.

const HOLD_MS = 800;
/** After this long a form can be sent again, in case its answer never comes. */
const SENDING_MS = 45000;

/** @type {number | undefined} */
let holding;
let sendingSince = -Infinity;

export const isSending = () => performance.now() - sendingSince < SENDING_MS;

/** @param {ParentNode} within */
export function holdButtons(within = document, duration = HOLD_MS) {
  for (const button of within.querySelectorAll("[data-held]")) button.setAttribute("disabled", "");
  clearTimeout(holding);
  holding = setTimeout(release, duration);
}

/** @param {Element} details */
function holdUnfolded(details) {
  if (details.querySelector("[data-held]") && !isSending()) holdButtons(details);
}

function release() {
  holding = undefined;
  if (document.hidden) return;
  const isStale = document.getElementById("stale")?.hidden === false;
  for (const button of document.querySelectorAll("[data-held]")) {
    button.toggleAttribute("disabled", isStale && Boolean(button.closest(".decide")));
  }
}

/** @param {Event} event */
function holdLonger(event) {
  const isAnAttempt =
    event instanceof KeyboardEvent
      ? event.key === "Enter"
      : event.target instanceof Element && event.target.closest("form, .decide");
  if (holding !== undefined && isAnAttempt && !isSending()) holdButtons();
}

/** @param {SubmitEvent} event */
function sendOnce(event) {
  if (!(event.target instanceof HTMLFormElement) || event.target.method !== "post") return;
  if (isSending()) return event.preventDefault();
  sendingSince = performance.now();
  if (event.submitter?.dataset.busy) event.submitter.textContent = event.submitter.dataset.busy;
  holdButtons(document, SENDING_MS);
}

/**
 * Keeps a half-typed reason for as long as the tab lasts, and says when it is too long.
 * @param {HTMLInputElement} field
 */
function mindReason(field) {
  const [key, most] = [`reason ${field.form?.action}`, Number(field.dataset.maxBytes)];
  const check = () => {
    const excess = new TextEncoder().encode(field.value).length - most;
    field.setCustomValidity(excess > 0 ? `A reason is at most ${most} bytes. This has ${excess} too many.` : "");
    if (excess > 0) field.reportValidity();
  };
  field.value ||= sessionStorage.getItem(key) ?? "";
  check();
  field.addEventListener("input", () => {
    check();
    sessionStorage.setItem(key, field.value);
  });
}

/**
 * A snapshot that was asked for is not forgotten when the review is loaded again. A grant is, since it needs a new look.
 * @param {HTMLInputElement} box
 */
function mindSnapshot(box) {
  const key = `snapshot ${box.form?.action}`;
  box.checked ||= sessionStorage.getItem(key) === "true";
  box.addEventListener("change", () => sessionStorage.setItem(key, String(box.checked)));
}

/**
 * A new sign-in link knows nothing of the page that was wanted, so the browser remembers that for ten minutes.
 * @param {HTMLInputElement} next
 */
function mindWayBack(next) {
  if (next.value) localStorage.setItem("next", JSON.stringify({ path: next.value, until: Date.now() + 600000 }));
  const { path, until } = JSON.parse(localStorage.getItem("next") ?? "{}");
  if (until > Date.now()) next.value = path;
  next.form?.addEventListener("submit", () => localStorage.removeItem("next"));
}

export function guardForms() {
  holdButtons();
  document.addEventListener("submit", sendOnce);
  document.addEventListener("pointerdown", holdLonger, true);
  document.addEventListener("keydown", holdLonger, true);
  document.addEventListener("toggle", ({ target }) => target instanceof Element && holdUnfolded(target), true);
  document.addEventListener("visibilitychange", () => isSending() || holdButtons());
  addEventListener("pageshow", (event) => event.persisted && location.reload());
  for (const field of document.querySelectorAll("input")) {
    if (field.name === "reason") mindReason(field);
    if (field.name === "snapshot") mindSnapshot(field);
    if (field.name === "next") mindWayBack(field);
  }
}
