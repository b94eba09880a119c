// A reader's verdict on a map. It is saved as it changes, and kept here until that has worked.
import { ask, element } from "./support.js";

const YEAR_S = 365 * 86400;
const drafts = new Set(); // each has a `path`, its `reader` if known yet, and the `fields` that changed
let saving = Promise.resolve(); // one save at a time, so that the last is the newest
let problem = "";
export let reviews = []; // by model
export const reviewEvents = new EventTarget();

// A cookie, because other storage is lost when the port changes.
const nameBox = document.getElementById("reader");
let reader = (nameBox.value = decodeURIComponent(/(?:^|; )pgcidl-reader=([^;]*)/.exec(document.cookie)?.[1] ?? ""));
nameBox.addEventListener("change", () => {
  reader = nameBox.value.trim();
  document.cookie = `pgcidl-reader=${encodeURIComponent(reader)}; path=/; max-age=${YEAR_S}; samesite=strict`;
  for (const draft of drafts) draft.reader ||= reader;
  reviewEvents.dispatchEvent(new Event("change"));
  saveAll();
});
addEventListener("beforeunload", (event) => drafts.size && event.preventDefault());
addEventListener("focus", () => (saving = saving.then(loadReviews))); // another tab may have saved

function received(answer) {
  if (!answer.problem) reviews = answer;
  reviewEvents.dispatchEvent(new Event("change"));
}

/** Returns a notice, if there is one. */
export async function loadReviews() {
  const [answer, damaged] = await Promise.all([ask("reviews"), ask("reviews/damaged")]);
  received(answer);
  return answer.problem ?? (damaged.length ? `These files in reviews/ are damaged, and are passed over: ${damaged.join(", ")}.` : "");
}

/** Resolves to whether nothing is left unsaved. */
export function saveAll() {
  return (saving = saving.then(async () => {
    for (const draft of [...drafts].filter((own) => own.reader)) {
      const { fields } = draft;
      const answer = await ask(draft.path, { reader: draft.reader, ...fields });
      problem = answer.problem ?? "";
      if (!problem && draft.fields === fields) drafts.delete(draft);
      received(answer);
    }
    return !drafts.size;
  }));
}

export function attachReview(form, path, model, slideId) {
  const { verdict, comment } = form.elements;
  const ownDraft = () => [...drafts].find((draft) => draft.path === path && draft.reader === reader);
  let editor; // who last changed this form

  function fill() {
    const all = (reviews[model] ?? []).filter((review) => review.slide_id === slideId);
    const own = { verdict: "", comment: "", ...all.find((review) => reader && review.reader === reader), ...ownDraft()?.fields };
    verdict.value = own.verdict;
    if (comment.value !== own.comment) comment.value = own.comment;
    const line = (review) => [review.reader || "Unnamed", review.verdict, review.comment].filter(Boolean).join(": ");
    const others = all.filter((review) => !reader || review.reader !== reader);
    form.querySelector("ul").replaceChildren(...others.map((review) => element("li", {}, line(review))));
    const cause = reader ? problem : "Type your name, at the top left.";
    const textContent = ownDraft() ? cause && `Not saved. ${cause}` : editor === reader ? "Saved." : "";
    Object.assign(form.querySelector("output"), { textContent, className: ownDraft() ? "problem" : "" });
  }

  const refill = () => (form.isConnected ? fill() : reviewEvents.removeEventListener("change", refill));
  queueMicrotask(() => reviewEvents.addEventListener("change", refill));
  form.oninput = ({ target }) => {
    const draft = ownDraft() ?? { path, reader };
    drafts.add(Object.assign(draft, { fields: { ...draft.fields, [target.name]: target.value } }));
    editor = reader;
    fill();
  };
  form.onchange = saveAll;
  form.onsubmit = (event) => {
    event.preventDefault();
    saveAll();
  };
  fill();
}
