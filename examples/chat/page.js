// Shows the conversation and the calls that wait. All that comes from the agent is set as text.

/** @typedef {Partial<Record<"user" | "assistant" | "line" | "output" | "error" | "label" | "url", string>>} Entry */
/** @typedef {{ id: string, digest: string, function: string, details: string, files: File[] }} Card */
/** @typedef {{ path: string, readable: boolean }} File */

/**
 * @param {string} tag
 * @param {object} properties
 * @param {(Node | string)[]} children
 */
function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

/** @param {string} text A character that cannot be seen could disguise a command. */
const plain = (text) => text.replace(/(?![\n\t])\p{C}/gu, (hidden) => `\\u{${hidden.codePointAt(0)?.toString(16)}}`);

/** @param {string} href @param {string} text */
const link = (href, text) => element("a", { href, target: "_blank", rel: "noreferrer" }, plain(text));

/** @param {string} path @param {object} body */
async function post(path, body) {
  const answer = await fetch(path, { method: "POST", body: JSON.stringify(body) });
  if (!answer.ok) alert(await answer.text());
  return answer.ok;
}

/** @param {Entry} entry */
function showEntry({ user, assistant, line, output, error, label, url }) {
  const parts = [
    user && element("p", { className: "user" }, user),
    assistant && element("p", {}, assistant),
    line && element("pre", {}, `$ ${plain(line)}\n${output}`),
    error && element("p", { className: "error" }, error),
    url && element("p", {}, link(url, label ?? url)),
  ];
  return element("div", {}, ...parts.map((part) => part ?? ""));
}

/** @param {Card} card */
function showCard({ id, digest, function: name, details, files }) {
  const rows = files.map(({ path, readable }) =>
    element("li", {}, readable ? link(`/file?${new URLSearchParams({ call: id, path })}`, path) : plain(path)),
  );
  const buttons = [true, false].map((approve) =>
    element(
      "button",
      { disabled: true, onclick: () => post("/decide", { id, digest, approve }) },
      approve ? "Approve" : "Reject",
    ),
  );
  // A second click on the last card must not land on this one.
  for (const button of buttons) setTimeout(() => button.removeAttribute("disabled"), 800);
  const what = details ? element("pre", {}, plain(details)) : "";
  return element("section", {}, element("h3", {}, name), what, element("ul", {}, ...rows), ...buttons);
}

/**
 * Replaces a part of the page, if its data has changed.
 * @template T
 * @param {string} id
 * @param {T[]} items
 * @param {(item: T) => Node | string} show
 */
function update(id, items, show) {
  const part = /** @type {HTMLElement} */ (document.getElementById(id));
  if (part.dataset.shown !== JSON.stringify(items)) part.replaceChildren(...items.map(show));
  part.dataset.shown = JSON.stringify(items);
}

async function refresh() {
  try {
    const { entries, pending, busy, problem } = await (await fetch("/state")).json();
    update("entries", entries, showEntry);
    update("pending", pending, showCard);
    update("problem", [problem], String);
    document.getElementById("send")?.toggleAttribute("disabled", busy);
  } catch {
    update("problem", ["The backend does not answer. Trying again."], String);
  }
  setTimeout(refresh, 400);
}

const [form] = document.forms;
form.addEventListener("submit", async (event) => {
  event.preventDefault();
  if (await post("/say", Object.fromEntries(new FormData(form)))) form.reset();
});
refresh();
