// Sorts, filters and unfolds the report's table of slides, in which each slide is one <tbody>.
const FIRST_ROWS = 40;
const table = document.getElementById("slide-table");
const filters = document.getElementById("filters");
const showAll = document.getElementById("show-all");
const [search, flag, tally] = filters.children;
const inOrder = new Intl.Collator(undefined, { numeric: true }).compare;
let limit = FIRST_ROWS;

function filter() {
  const words = search.value.toLowerCase().split(/\s+/);
  let found = 0;
  for (const slide of table.tBodies) {
    const text = slide.rows[0].textContent.toLowerCase();
    const flagged = !flag.value || slide.dataset.flags.split(",").includes(flag.value);
    const matches = flagged && words.every((word) => text.includes(word));
    slide.hidden = !matches || ++found > limit;
  }
  tally.textContent = `${Math.min(found, limit)} of ${table.tBodies.length} shown`;
  showAll.hidden = found <= limit;
}

function sortBy(heading) {
  const sign = heading.ariaSort === "ascending" ? -1 : 1;
  for (const other of heading.parentNode.cells) other.ariaSort = null;
  heading.ariaSort = sign > 0 ? "ascending" : "descending";
  const cells = [...table.tBodies].map((slide) => slide.rows[0].cells[heading.cellIndex]);
  cells.sort((a, b) => sign * (a.dataset.value - b.dataset.value || inOrder(a.textContent, b.textContent)));
  for (const cell of cells) table.append(cell.closest("tbody"));
  filter();
}

table.addEventListener("click", ({ target }) => {
  if (target.closest("thead th")) sortBy(target.closest("th"));
  else if (!target.closest(".reasons")) target.closest("tbody")?.classList.toggle("open");
});
filters.addEventListener("input", filter);
showAll.addEventListener("click", () => {
  limit = Infinity;
  filter();
});
filters.hidden = false;
filter();
