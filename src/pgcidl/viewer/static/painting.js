// A reader's corrections of one slide's map. Each change is saved at once, and answered with a preview.
import { ask } from "./support.js";

let unanswered = 0;
addEventListener("beforeunload", (event) => unanswered && event.preventDefault());

export class Painting extends EventTarget {
  strokes = [];
  /** Each tile's factor in the preview, if there are strokes. */
  factors;
  message = "";
  #path; #reader;
  #queue = Promise.resolve(); // one change at a time, so that they keep their order

  /** `path` is the model's for this slide. It sends "change". */
  constructor(path, reader) {
    super();
    [this.#path, this.#reader] = [path, reader];
    if (reader) this.#send({});
  }

  paint(factor, ring) {
    this.#send({ add: { factor, ring: ring.map((value) => Math.round(10 * value) / 10) } });
  }

  undo() {
    this.#send({ undo: true });
  }

  #send(change) {
    const isChange = Number(Boolean(change.add || change.undo));
    unanswered += isChange;
    this.#queue = this.#queue.then(async () => {
      const answer = await ask(`${this.#path}/corrections`, { reader: this.#reader, ...change });
      unanswered -= isChange;
      if (!answer.problem) [this.strokes, this.factors] = [answer.strokes, answer.factors];
      this.message = answer.problem ? `Not saved. ${answer.problem}` : answer.notice;
      this.dispatchEvent(new Event("change"));
    });
  }
}
