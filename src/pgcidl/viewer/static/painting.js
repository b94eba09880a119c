// A reader's strokes on one slide, saved or not, and the preview of the map that they give.
import { reader, readerEvents } from "./reader.js";
import { pathOf, run } from "./run.js";
import { causeOf, inTurn, keep, progress, saveAll, savingEvents, unsavedOn } from "./saving.js";
import { $, ask, counted, element } from "./support.js";

const NO_STROKES = { strokes: [], learnt: [] };
const isSame = (one, other) => one?.factor === other.factor && String(one.ring) === String(other.ring);

export class Painting extends EventTarget {
  /** If there are new strokes: each of the `tiles`' factors, and a fine map's `picture`. */
  preview;
  isWorking = false;
  #path;
  #subject;
  #stored = NO_STROKES;
  #previewed = "[]"; // the strokes of the last preview that was asked for
  #problem = "";

  /** `slide` and `model` are numbers. It sends "change", until `signal` aborts. */
  constructor(slide, model, signal) {
    super();
    this.#path = pathOf(slide, model);
    this.#subject = { kind: "corrections", slide: run.slides[slide].id, model: run.models[model].label };
    savingEvents.addEventListener("saved", ({ detail }) => this.#saved(detail), { signal });
    savingEvents.addEventListener("change", () => this.#update(), { signal });
    readerEvents.addEventListener("change", () => this.#changeReader(), { signal });
    addEventListener("focus", () => this.#load(), { signal }); // another tab may have painted
    this.#load();
  }

  get strokes() {
    const strokes = [...this.#stored.strokes];
    for (const { body } of this.#unsaved) {
      if (body.add && !isSame(strokes.at(-1), body.add)) strokes.push(body.add);
      const removed = body.remove ? strokes.findLastIndex((stroke) => isSame(stroke, body.remove)) : -1;
      if (removed >= 0) strokes.splice(removed, 1);
    }
    return strokes;
  }

  /** One line on what is saved, and what is going on. */
  get status() {
    const cause = causeOf(this.#unsaved);
    if (cause) return { text: `Not saved yet, but kept. ${cause}`, isProblem: true };
    if (this.#problem) return { text: this.#problem, isProblem: true };
    if (this.isWorking) return { text: "Working out the preview…" };
    if (this.#unsaved.length) return { text: "Saving…" };
    if (!this.strokes.length) return { text: "" };
    const strokes = counted(this.strokes.length, "stroke");
    if (!this.#newStrokes.length) return { text: `This run has learnt from your ${strokes}.` };
    return { text: `${strokes} saved as ${reader}. ${this.preview?.notice ?? ""}` };
  }

  add({ factor, ring }) {
    this.#change({ add: { factor, ring: ring.map((value) => Math.round(10 * value) / 10) } });
  }

  remove(stroke) {
    this.#change({ remove: stroke });
  }

  get #unsaved() {
    return unsavedOn("corrections", this.#subject.slide);
  }

  /** The strokes that the model has not learnt from. The others are in its map already. */
  get #newStrokes() {
    return this.strokes.filter((stroke) => !this.#stored.learnt.some((learnt) => isSame(learnt, stroke)));
  }

  #change(body) {
    keep({ ...this.#subject, body });
    saveAll();
  }

  #saved({ change, answer }) {
    const isThis = change.kind === "corrections" && change.slide === this.#subject.slide;
    if (isThis && change.reader === reader) this.#stored = answer;
  }

  #changeReader() {
    this.#stored = NO_STROKES;
    this.#update();
    this.#load();
  }

  #load() {
    inTurn(async () => {
      const asking = reader;
      const answer = asking ? await ask(`${this.#path}/corrections`, { reader: asking }) : NO_STROKES;
      if (asking !== reader || answer.isNameRefused) return;
      this.#problem = answer.problem ?? "";
      if (!answer.problem) this.#stored = answer;
      this.#update();
    });
  }

  #update() {
    const strokes = this.#newStrokes;
    if (JSON.stringify(strokes) !== this.#previewed) this.#makePreview(strokes);
    this.dispatchEvent(new Event("change"));
  }

  async #makePreview(strokes) {
    const asked = JSON.stringify(strokes);
    this.#previewed = asked;
    this.isWorking = strokes.length > 0;
    const answer = strokes.length ? await ask(`${this.#path}/preview`, strokes) : undefined;
    if (answer?.picture) {
      answer.picture = element("img", { src: answer.picture });
      await new Promise((resolve) => (answer.picture.onload = resolve)); // or the map would blink
    }
    if (asked !== this.#previewed) return;
    this.isWorking = false;
    if (answer?.problem) {
      this.#problem = `The preview is out of date. ${answer.problem}`;
      this.#previewed = ""; // so that the next change asks again
    } else {
      this.#problem = "";
      this.preview = answer;
    }
    this.dispatchEvent(new Event("change"));
  }
}

/** The commands that train again with this reader's strokes. */
function showTraining() {
  const { training, painted } = progress;
  $("training").hidden = !training;
  if (!training) return;
  $("training-slides").textContent = counted(painted.length, "painted slide");
  $("training-notes").textContent = training.notes.join(" ");
  const commands = training.commands.join("\n");
  if ($("commands").textContent !== commands) $("commands").textContent = commands; // or a selection is lost
}

savingEvents.addEventListener("change", showTraining);
$("copy").onclick = () => {
  getSelection().selectAllChildren($("commands"));
  navigator.clipboard.writeText(`${$("commands").textContent}\n`);
};
