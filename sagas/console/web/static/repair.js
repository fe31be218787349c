"use strict";

// A second click would send the same runs again, and be told that they all refuse.
document.addEventListener("submit", (event) => {
  const form = event.target;
  if (!("once" in form.dataset)) return;
  if (form.dataset.once) event.preventDefault();
  form.dataset.once = "sent";
});

addEventListener("pageshow", () => {
  for (const form of document.querySelectorAll("[data-once]")) form.dataset.once = "";
  // Going back to a page of a repair must not send its batch again.
  const [arrival] = performance.getEntriesByType("navigation");
  const rest = document.getElementById("rest");
  if (rest && !rest.dataset.continued && arrival?.type !== "back_forward") {
    rest.dataset.continued = "yes";
    rest.requestSubmit();
  }
});
