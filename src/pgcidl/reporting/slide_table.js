// Sorts, filters and unfolds the report's table of slides, in which each slide is one <tbody>.
const FIRST_ROWS = 40;
const PRINTED_MAPS = 3;
const table = document.getElementById("slide-table");
const filters = document.getElementById("filters");
const showAll = document.getElementById("show-all");
const [search, flag, tally] = filters.children;
const inOrder = new Intl.Collator(undefined, { numeric: true }).compare;
const texts = new Map([...table.tBodies].map((slide) => [slide, textsOf(slide)]));
let limit = FIRST_ROWS;

function plain(text) {
  return text.normalize("NFKC").toLowerCase().trim().replace(/\s+/g, " ");
}

// What a search looks at: the ids, also as "patient 9", and the other cells but for their numbers.
function textsOf(slide) {
  const ids = [];
  const cells = [];
  for (const cell of slide.rows[0].cells) {
    const text = plain(cell.firstChild?.textContent ?? "");
    if (cell.matches(".id")) ids.push(text, plain(`${cell.dataset.title ?? "slide"} ${text}`));
    cells.push(cell.matches(".number") ? text.replace(/[\d.+-]/g, "") : text);
  }
  return { ids, cells };
}

// The slides that match best. A number is never taken as a part of a longer one.
function matching(query) {
  const [, column = "", number] = query.match(/^(slide |patient |site )?(\d+)$/) ?? [];
  const tests = [({ ids }) => ids.includes(query), ({ cells }) => cells.includes(query)];
  if (number) {
    const numbered = new RegExp(`^${column}\\D*0*${number}$`);
    const word = new RegExp(`(^|[^a-z\\d])${query}($|[^a-z\\d])`);
    tests.push(({ ids }) => ids.some((text) => numbered.test(text)));
    tests.push(({ cells }) => cells.some((text) => word.test(text)));
  } else if (query.includes(" ")) {
    const byWord = query.split(" ").map((word) => new Set(matching(word)));
    tests.push((_, slide) => byWord.every((found) => found.has(slide)));
  } else {
    tests.push(({ cells }) => cells.some((text) => text.includes(query)));
  }
  for (const test of tests) {
    const found = [...table.tBodies].filter((slide) => test(texts.get(slide), slide));
    if (found.length) return found;
  }
  return [];
}

function filter() {
  const query = plain(search.value);
  let found = query ? matching(query) : [...table.tBodies];
  if (flag.value) found = found.filter((slide) => slide.dataset.flags.split(",").includes(flag.value));
  const shown = found.slice(0, limit);
  const visible = new Set(shown);
  const printed = shown.filter((slide) => slide.querySelector(".overview")).slice(0, PRINTED_MAPS);
  for (const slide of table.tBodies) {
    slide.hidden = !visible.has(slide);
    slide.classList.toggle("printed", printed.includes(slide));
  }
  const chosen = [query && `“${search.value.trim()}”`, flag.value].filter(Boolean).join(", ");
  tally.textContent = `${shown.length} of ${chosen ? found.length : table.tBodies.length} shown`;
  if (chosen) tally.textContent += ` for ${chosen}, of ${table.tBodies.length} in all`;
  showAll.hidden = found.length <= limit;
}

function sortBy(heading) {
  const sign = heading.ariaSort === "ascending" ? -1 : 1;
  for (const other of heading.parentNode.cells) other.ariaSort = null;
  heading.ariaSort = sign > 0 ? "ascending" : "descending";
  const cells = [...table.tBodies].map((slide) => slide.rows[0].cells[heading.cellIndex]);
  cells.sort((a, b) => {
    const emptyLast = !a.textContent - !b.textContent;
    const byValue = a.dataset.value - b.dataset.value;
    return emptyLast || sign * (byValue || inOrder(a.textContent, b.textContent));
  });
  for (const cell of cells) table.append(cell.closest("tbody"));
  filter();
}

// A phone shows an overview's panels one under another, each cut from a copy of the picture.
function copyPanels(slide) {
  const overview = slide.querySelector(".overview");
  if (!overview) return;
  for (let panel = overview.children.length; panel < overview.dataset.panels; panel++) {
    const copy = overview.firstChild.cloneNode();
    copy.alt = "";
    copy.style.setProperty("--panel", panel);
    overview.append(copy);
  }
  overview.style.setProperty("--panels", overview.dataset.panels);
}

table.addEventListener("click", ({ target }) => {
  const slide = target.closest("#slide-table > tbody");
  if (!slide) {
    if (target.closest("th")) sortBy(target.closest("th"));
  } else if (!target.closest(".reasons")) {
    slide.classList.toggle("open");
    copyPanels(slide);
  }
});
filters.addEventListener("input", () => {
  filter();
  history.replaceState([search.value, flag.value], "");
});
// After Back, a browser fills the fields in again: late, and not always with their last values.
addEventListener("pageshow", () =>
  setTimeout(() => {
    if (history.state) [search.value, flag.value] = history.state;
    filter();
  }),
);
showAll.addEventListener("click", () => {
  limit = Infinity;
  filter();
});
table.querySelectorAll(".open").forEach(copyPanels);
filters.hidden = false;
filter();
