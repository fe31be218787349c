"use strict";

// Each page of a bulk repair sends the next batch, unless someone has gone back to it.
addEventListener("pageshow", ({ persisted }) => {
  const [arrival] = performance.getEntriesByType("navigation");
  if (!persisted && arrival?.type !== "back_forward") document.getElementById("rest")?.requestSubmit();
});
