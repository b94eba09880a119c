// One model's answer for the slide, its reasons, and its answer without some tiles.
import { rowsWithin } from "./overlay.js";
import { attachReview } from "./review.js";
import { run } from "./run.js";
import { ask, element, fromTemplate, signed, swatch } from "./support.js";

const SLOW_MS = 3000;
const RISK_SCALE = "A risk of 0 is the median training patient's, and each 1 is a standard deviation among them.";
const percent = (share) => `${(100 * share).toFixed(1)}%`;
const number = (value) => (Math.abs(value) < 1000 ? value.toPrecision(3) : value.toFixed(0));
const tableRow = (tag, ...cells) => element("tr", {}, ...cells.map((cell) => element(tag, {}, cell)));

export class Card extends EventTarget {
  #map;
  #pane;
  #prediction;
  #asked = 0;

  /** `slide` and `model` are numbers, and `signal` aborts when it goes. It sends "change" when a factor is switched. */
  constructor(slide, model, map, pane, signal) {
    super();
    this.#map = map;
    this.#pane = pane;
    this.root = fromTemplate("card");
    const { label, caveat, answers } = run.models[model];
    if (run.models.length > 1) this.#part("model").textContent = label;
    if (map.problem) {
      this.root.replaceChildren(this.#part("model"), element("p", { className: "problem" }, map.problem));
      return;
    }
    const { prediction, flags } = answers[slide];
    this.#prediction = prediction;
    const notes = flags.filter((flag) => flag !== "seen in training");
    if (map.bag > 1) notes.push(`from its patient's ${map.bag} slides together`);
    this.#part("verdict").append("Predicted ", element("b", {}, prediction), " ", element("small", { className: "flag" }, notes.join("; ")));
    if (map.seen) this.#part("seen").append(element("b", {}, "Seen in training. "), map.seen);
    if (map.outlook) this.#part("outlook").append(map.outlook, element("small", {}, RISK_SCALE));
    this.#part("trust").textContent = map.trust;
    this.#part("trust").classList.toggle("problem", map.isUnreliable);
    this.#part("caveat").textContent = caveat;
    this.#showChances();
    if (map.factors) this.#showFactors();
    if (map.tiles) this.#showExamples(slide);
    if (map.whyNoMap) this.root.querySelector("form h3").textContent = "Is this answer right?";
    attachReview(this.root.querySelector("form"), slide, model, signal);
  }

  get switchedOff() {
    return new Set([...this.root.querySelectorAll(".factors input:not(:checked)")].map((box) => Number(box.value)));
  }

  restoreFactors() {
    for (const box of this.root.querySelectorAll(".factors input")) box.checked = true;
  }

  async leaveOut(regions) {
    if (!this.#map.tiles) return;
    const rows = rowsWithin(this.#map.tiles, this.switchedOff, regions);
    const status = this.#part("what-if");
    const asked = ++this.#asked;
    this.#pane.setLeftOut(rows, regions);
    this.#showChances();
    if (!rows.length) {
      status.textContent = regions.length ? "No tile lies in that region." : "";
      return;
    }
    status.textContent = "Running the model again…";
    const slow = setTimeout(() => {
      if (asked === this.#asked) status.append(" If the slide's features are gone, making them again can take minutes.");
    }, SLOW_MS);
    const answer = await ask(`${this.#map.path}/what-if`, rows);
    clearTimeout(slow);
    if (asked !== this.#asked) return;
    if (answer.problem) {
      status.textContent = answer.problem;
      return;
    }
    const count = `${rows.length.toLocaleString("en")} of ${this.#map.tiles.x.length.toLocaleString("en")} tiles`;
    status.replaceChildren(`Without ${count}, `, ...this.#changeTo(answer), ".", answer.outlook ? ` ${answer.outlook}` : "");
    this.#showChances(answer.probabilities);
  }

  #changeTo({ prediction, probabilities }) {
    if (run.numberName) {
      const [output] = run.classes;
      const change = probabilities[output] - this.#map.probabilities[output];
      return [`the ${run.numberName} changes by `, element("b", {}, signed(change))];
    }
    return [prediction === this.#prediction ? "it still predicts " : "it predicts ", element("b", {}, prediction)];
  }

  #part(name) {
    return this.root.querySelector(`.${name}`);
  }

  #showChances(without) {
    const columns = [this.#map.probabilities, ...(without ? [without] : [])];
    const { numberName, classes } = run;
    const shown = numberName ? number : percent;
    this.#part("chances").replaceChildren(
      tableRow("th", numberName ? "Answer" : "Probability", this.#map.whyNoMap ? "" : "All tiles", ...(without ? ["Without them"] : [])),
      ...classes.map((name) => tableRow("td", numberName ?? name, ...columns.map((column) => shown(column[name])))),
    );
  }

  #showFactors() {
    const rows = run.factors.map(({ key, name, colour }, index) => {
      const { tiles, area_mm2: area, weight } = this.#map.factors[key];
      const box = element("input", { type: "checkbox", value: index, checked: true, disabled: !tiles || !this.#map.tiles });
      box.onchange = () => this.dispatchEvent(new Event("change"));
      const size = area === null ? `${tiles} tiles` : `${area.toFixed(area < 1 ? 3 : 1)} mm²`;
      return tableRow("td", element("label", {}, box, swatch(colour), name), size, `${Math.round(100 * weight)}%`);
    });
    const heading = tableRow("th", "Untick to leave out", "Area", this.#map.bag > 1 ? "Share of this slide's part" : "Share of the decision");
    this.#part("factors").append(heading, ...rows);
  }

  #showExamples(slide) {
    const { side, x, y } = this.#map.tiles;
    const button = (row, rank) => {
      const src = `api/slides/${slide}/squares/${Math.max(0, x[row])}/${Math.max(0, y[row])}/${side}`;
      const image = element("img", { src, alt: `Tile ${rank + 1}` });
      return element("button", { title: "Go to this tile", onclick: () => this.#pane.flyTo(row) }, image);
    };
    for (const { title, tiles } of this.#map.examples) {
      if (tiles.length) this.#part("examples").append(element("h3", {}, title), element("div", {}, ...tiles.map(button)));
    }
  }
}
