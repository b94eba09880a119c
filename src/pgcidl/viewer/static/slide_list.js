// The list of slides, with its search box and this reader's progress.
import { run } from "./run.js";
import { progress, savingEvents } from "./saving.js";
import { ranks } from "./search.js";
import { $, element } from "./support.js";

export class SlideList {
  #items;
  #order = [...run.slides.keys()];
  #model = 0;
  #described; // the progress that the list shows
  #reviewed;
  #painted;

  /** `open` takes a slide's number. */
  constructor(open) {
    this.#items = run.slides.map(({ id }, slide) =>
      element("li", {}, element("button", { onclick: () => open(slide), tabIndex: -1 }, id, element("small"))),
    );
    for (const item of this.#items) $("slides").append(item);
    $("search").onkeydown = ({ key }) => {
      if (key !== "Enter") return;
      const first = this.#order.find((slide) => !this.#items[slide].hidden);
      if (first !== undefined) open(first);
      $("search").blur();
    };
    $("search").oninput = () => this.#filter();
    $("which").onchange = () => this.#filter();
    savingEvents.addEventListener("change", () => this.#described !== progress && this.#describe());
    this.#describe();
  }

  select(slide, model) {
    if (model !== this.#model) {
      this.#model = model;
      this.#describe();
    }
    // Tab stops at the current slide alone. N and P reach the others.
    Object.assign($("slides").querySelector("[aria-current]") ?? {}, { ariaCurrent: null, tabIndex: -1 });
    Object.assign(this.#items[slide].firstChild, { ariaCurrent: "true", tabIndex: 0 });
    this.#items[slide].scrollIntoView({ block: "nearest" });
  }

  /** The next slide in the direction `step` that the list shows, or else this one. */
  neighbour(slide, step) {
    let place = this.#order.indexOf(slide) + step;
    while (this.#items[this.#order[place]]?.hidden) place += step;
    return this.#order[place] ?? slide;
  }

  clearSearch() {
    $("search").value = "";
    this.#filter();
  }

  #describe() {
    const reviews = progress.reviews[this.#model] ?? [];
    const reviewedByAny = new Set(reviews.map((review) => review.slide_id));
    const paintedByAny = new Set(progress.paintedByAny);
    this.#described = progress;
    this.#reviewed = new Set(reviews.filter((review) => review.isMine).map((review) => review.slide_id));
    this.#painted = new Set(progress.painted);
    run.slides.forEach(({ id, patient }, slide) => {
      const { prediction, flags } = run.models[this.#model].answers[slide];
      const mine = [this.#reviewed.has(id) && "✓ reviewed", this.#painted.has(id) && "✎ painted"];
      const others = [!mine[0] && reviewedByAny.has(id) && "review", !mine[1] && paintedByAny.has(id) && "strokes"];
      const othersText = others.filter(Boolean).join(" and ");
      this.#items[slide].querySelector("small").replaceChildren(
        element("span", {}, patient && ` patient ${patient}`),
        element("span", {}, prediction && ` predicted ${prediction}`),
        element("span", { className: "flag" }, flags.length ? ` ${flags.join(", ")}` : ""),
        element("b", {}, mine.some(Boolean) ? ` ${mine.filter(Boolean).join(" ")}` : ""),
        element("span", {}, othersText && ` another's ${othersText}`),
      );
    });
    const count = run.slides.length.toLocaleString("en");
    $("progress").textContent = `You have reviewed ${this.#reviewed.size} of ${count}, and painted ${this.#painted.size}.`;
    this.#filter();
  }

  #isChosen(slide) {
    const { id } = run.slides[slide];
    switch ($("which").value) {
      case "open":
        return !this.#reviewed.has(id);
      case "reviewed":
        return this.#reviewed.has(id);
      case "painted":
        return this.#painted.has(id);
      case "seen":
        return run.models[this.#model].answers[slide].flags.includes("seen in training");
      default:
        return true;
    }
  }

  #filter() {
    const reviews = Map.groupBy(progress.reviews.flat(), (review) => review.slide_id);
    const searched = run.slides.map(({ id, label, patient, site, file }, slide) => {
      const remarks = (reviews.get(id) ?? []).flatMap(({ reader, comment }) => [reader, comment]);
      return { id, patient, site, file, text: [this.#items[slide].textContent, label, ...remarks].join(" ") };
    });
    const found = ranks($("search").value, searched);
    this.#items.forEach((item, slide) => (item.hidden = found[slide] === undefined || !this.#isChosen(slide)));
    // One that is not found goes first, so that N leads from it to all that are.
    const order = [...run.slides.keys()].sort((a, b) => (found[a] ?? -1) - (found[b] ?? -1));
    if (String(order) !== String(this.#order)) {
      this.#order = order;
      for (const slide of order) $("slides").append(this.#items[slide]);
    }
    $("no-match").hidden = this.#items.some((item) => !item.hidden);
  }
}
