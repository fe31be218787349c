"use strict";

document.addEventListener("click", ({ target }) => {
  if (target.dataset.opens) document.getElementById(target.dataset.opens).showModal();
  if ("closes" in target.dataset) target.closest("dialog").close();
});

document.addEventListener("keydown", (event) => {
  const search = document.querySelector("input[type=search]");
  if (event.key === "/" && search && !event.target.closest("input, textarea, select, dialog")) {
    event.preventDefault();
    search.focus();
  }
});

// Nothing moves under someone who is confirming a repair or copying a command.
const isBusy = () => document.hidden || document.querySelector("dialog[open]") || !getSelection().isCollapsed;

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

document.querySelectorAll("[data-live]").forEach(keepFresh);
