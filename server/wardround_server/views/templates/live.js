// Polls the server and replaces each section that has changed. The server escapes all text.
const POLL_INTERVAL_MS = 1500;
const displayedHtml = {};

async function refreshSections() {
  try {
    const taskCount = document.querySelector("[data-tasks]")?.dataset.tasks ?? 0;
    const response = await fetch(`sections?task_count=${taskCount}`);
    for (const [id, html] of Object.entries(await response.json())) {
      if (displayedHtml[id] !== html) replaceSection(document.getElementById(id), (displayedHtml[id] = html));
    }
    document.getElementById("stale").hidden = true;
  } catch {
    document.getElementById("stale").hidden = false;
  }
  setTimeout(refreshSections, POLL_INTERVAL_MS);
}

// Preserves open <details> elements and scroll offsets.
function replaceSection(section, html) {
  const openIds = [...section.querySelectorAll("details[open]")].map((details) => details.id);
  const offsets = [...section.querySelectorAll(".scroll")].map((box) => [box.scrollLeft, box.scrollTop]);
  section.innerHTML = html;
  openIds.forEach((id) => document.getElementById(id)?.setAttribute("open", ""));
  section.querySelectorAll(".scroll").forEach((box, index) => box.scrollTo(...(offsets[index] ?? [0, 0])));
}

setTimeout(refreshSections, POLL_INTERVAL_MS);
