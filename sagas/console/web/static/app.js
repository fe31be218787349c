"use strict";

document.addEventListener("click", ({ target }) => {
  if (target.dataset.opens) document.getElementById(target.dataset.opens).showModal();
  if ("closes" in target.dataset) target.closest("dialog").close();
});

// A form that was refused comes back open, as it was typed.
document.querySelector("dialog[data-refused]")?.showModal();

// A change is sent once, however often its button is clicked before the answer comes.
const sent = new Set();
document.addEventListener("submit", (event) => {
  if (event.defaultPrevented || event.target.method !== "post") return;
  if (sent.has(event.target)) return event.preventDefault();
  sent.add(event.target);
  setTimeout(() => sent.delete(event.target), 10000); // the answer may never come
});
addEventListener("pageshow", () => sent.clear());

document.addEventListener("keydown", (event) => {
  const search = document.querySelector("input[type=search]");
  if (event.key === "/" && search && !event.target.closest("input, textarea, select, dialog")) {
    event.preventDefault();
    search.focus();
  }
});

// Nothing moves under someone who is confirming a repair or copying a command.
const isBusy = () => document.hidden || document.querySelector("dialog[open]") || !getSelection().isCollapsed;

// It floats, since a line added to the page would move the text that is being selected.
function sayWhenPaused() {
  const note = Object.assign(document.createElement("p"), { id: "paused", className: "notice pending", hidden: true });
  note.textContent = "Live updates are paused while text is selected.";
  note.setAttribute("role", "status");
  Object.assign(note.style, { position: "fixed", right: "12px", bottom: "0", userSelect: "none", pointerEvents: "none" });
  document.body.append(note);
  document.addEventListener("selectionchange", () => (note.hidden = getSelection().isCollapsed));
}

// The attempt that this page has offered to resolve, by operation. An update never re-aims a form.
const offered = new Map();
const attemptsIn = (page) =>
  [...page.querySelectorAll("input[name=attempt]")].map((each) => [each.form.elements.operation.value, each.value]);

function isOvertaken(live, fresh) {
  for (const [operation, attempt] of attemptsIn(live)) offered.set(operation, attempt);
  return attemptsIn(fresh).some(([operation, attempt]) => (offered.get(operation) ?? attempt) !== attempt);
}

async function refresh(live) {
  const response = await fetch(live.dataset.live || location.href, { signal: AbortSignal.timeout(10000) });
  const page = new DOMParser().parseFromString(await response.text(), "text/html");
  const fresh = page.querySelector("[data-live]");
  if (!response.ok || !fresh) throw new Error("no page");
  if (isOvertaken(live, fresh)) {
    document.getElementById("overtaken").hidden = false;
    return;
  }
  for (const each of live.querySelectorAll("details[id]")) page.getElementById(each.id)?.toggleAttribute("open", each.open);
  if (isBusy() || fresh.innerHTML === live.innerHTML) return;
  const focused = live.contains(document.activeElement) && document.activeElement.id;
  const scrolled = [...live.querySelectorAll(".scrolls")].map((each) => [each.id, each.scrollLeft, each.scrollTop]);
  live.replaceChildren(...fresh.childNodes);
  for (const [id, left, top] of scrolled) document.getElementById(id)?.scrollTo(left, top);
  if (focused) document.getElementById(focused)?.focus({ preventScroll: true });
}

async function keepFresh(live) {
  const stale = document.getElementById("stale");
  let pause = 2000;
  while (document.getElementById("overtaken")?.hidden ?? true) {
    await new Promise((wake) => setTimeout(wake, pause));
    if (isBusy()) continue;
    const began = performance.now();
    stale.hidden = await refresh(live).then(() => true, () => false);
    // A slow page is asked for less often, so that an open tab does not load the database.
    pause = Math.min(30000, Math.max(2000, 10 * (performance.now() - began)));
  }
}

if (document.querySelector("[data-live]")) sayWhenPaused();
document.querySelectorAll("[data-live]").forEach(keepFresh);
