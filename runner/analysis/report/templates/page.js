// Sorts the tables, and lists the sections under the title.

const collator = new Intl.Collator(undefined, { numeric: true });

// A number, else a text, else null for a cell that has no value.
function valueOf(cell) {
  if (!cell || cell.classList.contains("reason")) return null;
  if ("value" in cell.dataset) return Number(cell.dataset.value);
  const text = cell.textContent.trim();
  return text === "" || text === "-" ? null : text;
}

// Numbers come before texts and empty cells last, in either direction.
function compare(a, b, direction) {
  const kind = value => (value === null ? 2 : typeof value === "string" ? 1 : 0);
  if (kind(a) !== kind(b) || a === null) return kind(a) - kind(b);
  return direction * (typeof a === "string" ? collator.compare(a, b) : a - b);
}

function sortBy(heading) {
  const isFigure = heading.classList.contains("figure");
  const descends = heading.ariaSort ? heading.ariaSort === "ascending" : isFigure;
  for (const other of heading.parentElement.cells) other.ariaSort = null;
  heading.ariaSort = descends ? "descending" : "ascending";

  // Sorting by a figure makes a ranking, which a failed or marked row must not head.
  const tier = row => (isFigure ? Number(row.dataset.tier ?? 0) : 0);
  const value = row => valueOf(row.cells[heading.cellIndex]);
  const body = heading.closest("table").tBodies[0];
  body.append(...[...body.rows].sort((a, b) => tier(a) - tier(b) || compare(value(a), value(b), descends ? -1 : 1)));
  body.closest(".scroll").scrollTop = 0;
}

for (const heading of document.querySelectorAll("th[data-sort]")) {
  heading.addEventListener("click", () => sortBy(heading));
}

for (const { parentElement: section, textContent } of document.querySelectorAll("section > h2")) {
  const link = Object.assign(document.createElement("a"), { href: `#${section.id}`, textContent });
  // In a frame, as in MLflow, following the link could load another page.
  link.onclick = event => {
    event.preventDefault();
    section.scrollIntoView();
  };
  document.querySelector("nav").append(link);
}
