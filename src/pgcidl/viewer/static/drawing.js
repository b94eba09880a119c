// What is drawn on one slide, in its order: regions to leave out, and strokes. Undo and redo.
import { reader } from "./reader.js";
import { run } from "./run.js";
import { recall, remember } from "./support.js";

export class Drawing extends EventTarget {
  #regions = []; // each has its `ring`, and how many `strokes` came before it
  #slideId;

  /** `painting` is undefined if the map cannot be corrected. It sends "change" when the regions do. */
  constructor(slide, painting) {
    super();
    this.#slideId = run.slides[slide].id;
    this.painting = painting;
  }

  get regions() {
    return this.#regions.map((region) => region.ring);
  }

  get strokes() {
    return this.painting?.strokes ?? [];
  }

  /** What `undo` would take back: "region", "stroke", or "". */
  get last() {
    if (this.#regions.at(-1)?.strokes >= this.strokes.length) return "region";
    return this.strokes.length ? "stroke" : "";
  }

  get canRedo() {
    const next = this.#undone.at(-1);
    return Boolean(next && (this.painting || !next.factor));
  }

  /** Paint a ring as a `factor`, or without one leave it out. */
  add({ factor, ring }) {
    if (factor) this.painting.add({ factor, ring });
    else this.#setRegions([...this.#regions, { ring, strokes: this.strokes.length }]);
  }

  undo() {
    if (this.last === "region") {
      this.#undone = [...this.#undone, { ring: this.regions.at(-1) }];
      this.#setRegions(this.#regions.slice(0, -1));
    } else if (this.last) {
      this.#undone = [...this.#undone, this.strokes.at(-1)];
      this.painting.remove(this.strokes.at(-1));
    }
  }

  redo() {
    if (!this.canRedo) return;
    const shape = this.#undone.at(-1);
    this.#undone = this.#undone.slice(0, -1);
    this.add(shape);
  }

  clearRegions() {
    this.#setRegions([]);
  }

  #setRegions(regions) {
    this.#regions = regions;
    this.dispatchEvent(new Event("change"));
  }

  /** The tab keeps what was taken back, over other slides and a reload. */
  get #undone() {
    return recall(sessionStorage, this.#key) ?? [];
  }

  set #undone(shapes) {
    remember(sessionStorage, this.#key, shapes);
  }

  get #key() {
    return JSON.stringify(["pgcidl-undone", run.key, this.#slideId, reader]);
  }
}
