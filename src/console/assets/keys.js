// Keyboard shortcuts. One moves the focus or follows a link, and none decides by itself.
//
// Someone who types words outside a field is not giving shortcuts. So the first key that is none turns them all off,
// until Escape, Tab or a click.

let isTyping = false;
/** @type {HTMLElement | undefined} The button that a shortcut has focused. Only Enter, as the very next key, presses it. */
let offered;
let lastMoveAt = -Infinity;

/** So soon after `j` or `k`, another letter is part of a word. */
const WORD_MS = 1000;

/** @param {boolean} value */
function setTyping(value) {
  isTyping = value;
  document.getElementById("typing")?.toggleAttribute("hidden", !value);
}

/** @param {string} key */
function targetOf(key) {
  const step = Number(key === "j") - Number(key === "k");
  if (!step) return document.querySelector(`[data-key="${CSS.escape(key)}"], [data-go="${CSS.escape(key)}"]`);
  const rows = [...document.querySelectorAll("[data-row]")];
  const at = document.activeElement ? rows.indexOf(document.activeElement) : -1;
  return rows[Math.min(rows.length - 1, Math.max(0, at + step))] ?? document.body;
}

/** @param {KeyboardEvent} event */
function onKey(event) {
  const active = /** @type {HTMLElement} */ (document.activeElement);
  const wasOffered = active === offered;
  offered = undefined;
  if (wasOffered && !["Enter", "Tab"].includes(event.key)) active.blur();
  if (event.key === "Escape") active.blur();
  if (event.key.length > 1) lastMoveAt = -Infinity;
  if (event.key === "Escape" || event.key === "Tab") return setTyping(false);
  // A held Enter must not press what comes next, and Enter on an option must not send its form.
  if (event.key === "Enter" && (event.repeat || active.matches("[form]"))) return event.preventDefault();
  if (event.key.length > 1 || event.ctrlKey || event.metaKey || event.altKey || active.matches("input, select")) return;
  // A space scrolls, or presses what Tab has reached.
  if (event.key === " " && !wasOffered && !isTyping) return;

  event.preventDefault();
  const isMove = "jk".includes(event.key);
  const isInWord = (wasOffered && !event.repeat) || (!isMove && event.timeStamp - lastMoveAt < WORD_MS);
  if (isMove) lastMoveAt = event.timeStamp;
  const target = isTyping || isInWord ? null : targetOf(event.key);
  if (!(target instanceof HTMLElement)) {
    active.blur();
    return setTyping(Boolean(document.getElementById("typing")));
  }
  if (target.dataset.go) return target.click();
  target.focus();
  if (target instanceof HTMLButtonElement) offered = target;
}

export function listenToKeys() {
  document.addEventListener("keydown", onKey);
  document.addEventListener("pointerdown", () => setTyping(false));
}
