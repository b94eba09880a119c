// The list of slides, with its search box.
import { reviewEvents, reviews } from "./review.js";
import { element } from "./support.js";

const [list, search] = ["slides", "search"].map((id) => document.getElementById(id));

export class SlideList {
  #run; #items;
  #model = 0;

  constructor(run, open) {
    this.#run = run;
    this.#items = run.slides.map(({ id }, slide) =>
      element("li", {}, element("button", { onclick: () => open(slide), tabIndex: -1 }, id, element("small"))),
    );
    for (const item of this.#items) list.append(item);
    search.onkeydown = ({ key }) => {
      if (key !== "Enter") return;
      this.#items.find((item) => !item.hidden)?.firstChild.click();
      search.blur();
    };
    search.oninput = () => this.#filter();
    reviewEvents.addEventListener("change", () => this.#describe());
    this.#describe();
  }

  select(slide, model) {
    if (model !== this.#model) {
      this.#model = model;
      this.#describe();
    }
    // Tab stops at the current slide alone. N and P reach the others.
    Object.assign(list.querySelector("[aria-current]") ?? {}, { ariaCurrent: null, tabIndex: -1 });
    Object.assign(this.#items[slide].firstChild, { ariaCurrent: "true", tabIndex: 0 });
    this.#items[slide].scrollIntoView({ block: "nearest" });
  }

  /** The next slide in the direction `step` that the search shows, or else this one. */
  neighbour(slide, step) {
    let next = slide + step;
    while (this.#items[next]?.hidden) next += step;
    return this.#items[next] ? next : slide;
  }

  #describe() {
    const reviewed = new Set(reviews[this.#model]?.map((review) => review.slide_id));
    this.#run.models[this.#model].answers.forEach(({ prediction, flags }, slide) => {
      const notes = element("span", { className: "flag" }, flags.join(", "));
      const mark = reviewed.has(this.#run.slides[slide].id) ? " ✓ reviewed" : "";
      this.#items[slide].querySelector("small").replaceChildren(prediction ? ` predicted ${prediction} ` : " ", notes, mark);
    });
    this.#filter();
  }

  #filter() {
    const words = search.value.toLowerCase().split(/\s+/);
    const said = Map.groupBy(reviews.flat(), (review) => review.slide_id);
    this.#items.forEach((item, slide) => {
      const { id, label, words: more } = this.#run.slides[slide];
      const remarks = (said.get(id) ?? []).flatMap(({ reader, comment }) => [reader, comment]);
      const text = [item.textContent, label, more, ...remarks].join(" ").toLowerCase();
      item.hidden = !words.every((word) => text.includes(word));
    });
    document.getElementById("no-match").hidden = this.#items.some((item) => !item.hidden);
  }
}
