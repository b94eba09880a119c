// A reader's verdict on a map. The form shows what is stored, with any change that is on its way.
import { reader } from "./reader.js";
import { run } from "./run.js";
import { causeOf, keep, progress, saveAll, savingEvents, unsavedOn } from "./saving.js";
import { element } from "./support.js";

/** `slide` and `model` are numbers. The form follows what is saved until `signal` aborts. */
export function attachReview(form, slide, model, signal) {
  const { verdict, comment } = form.elements;
  const subject = { kind: "review", slide: run.slides[slide].id, model: run.models[model].label };
  const drafts = () => unsavedOn("review", subject.slide).filter((change) => change.model === subject.model);
  let editor; // who last changed this form

  function fill() {
    const reviews = (progress.reviews[model] ?? []).filter((review) => review.slide_id === subject.slide);
    const stored = reviews.find((review) => review.isMine);
    const shown = Object.assign({ verdict: "", comment: "" }, stored, ...drafts().map((draft) => draft.body));
    // Not by `verdict.value`, with which browsers never choose the button whose value is empty.
    for (const button of verdict) button.checked = button.value === shown.verdict;
    if (comment.value !== shown.comment) comment.value = shown.comment;
    form.querySelector("ul").replaceChildren(...reviews.filter((review) => !review.isMine).map(lineOf));
    const output = form.querySelector("output");
    const cause = causeOf(drafts());
    output.className = cause && "problem";
    if (drafts().length) output.textContent = cause && `Not saved. ${cause}`;
    else output.textContent = stored || editor === reader ? "Saved." : "";
  }

  form.oninput = ({ target }) => {
    const draft = drafts().at(-1);
    editor = reader;
    keep({ ...subject, body: { ...draft?.body, [target.name]: target.value } }, draft);
  };
  form.onchange = saveAll;
  form.onsubmit = (event) => {
    event.preventDefault();
    saveAll();
  };
  savingEvents.addEventListener("change", fill, { signal });
  fill();
}

function lineOf({ reader, verdict, comment }) {
  return element("li", {}, [reader || "Unnamed", verdict, comment].filter(Boolean).join(": "));
}
