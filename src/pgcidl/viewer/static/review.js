// A reader's verdict on a map. It is saved as it changes, and kept here until that has worked.
import { ask, element } from "./support.js";

const unsaved = new Map();
let saving = Promise.resolve(); // one save at a time, so that the last is the newest
export let reviews = []; // by model
export const reviewEvents = new EventTarget();

const reader = document.getElementById("reader");
reader.value = localStorage.getItem("pgcidl-reader") ?? "";
reader.oninput = () => localStorage.setItem("pgcidl-reader", reader.value.trim());

addEventListener("beforeunload", (event) => unsaved.size && event.preventDefault());

function received(answer) {
  if (!answer.problem) reviews = answer;
  reviewEvents.dispatchEvent(new Event("change"));
  return answer.problem;
}

export const loadReviews = async () => received(await ask("reviews"));

export function attachReview(form, path, model, slideId) {
  const { verdict, comment } = form.elements;
  const status = form.querySelector("output");
  const ofSlide = () => (reviews[model] ?? []).filter((review) => review.slide_id === slideId);
  const opinion = () => ({ reader: reader.value.trim(), verdict: verdict.value, comment: comment.value });
  const say = (textContent, className = "") => Object.assign(status, { textContent, className });

  function listOthers() {
    const others = ofSlide().filter((review) => review.reader !== opinion().reader);
    const line = (review) => [review.reader || "Unnamed", review.verdict, review.comment].filter(Boolean).join(": ");
    form.querySelector("ul").replaceChildren(...others.map((review) => element("li", {}, line(review))));
  }

  function fill() {
    const own = unsaved.get(path) ?? ofSlide().find((review) => review.reader === opinion().reader);
    [verdict.value, comment.value] = [own?.verdict ?? "", own?.comment ?? ""];
    say(unsaved.has(path) ? "Not saved yet." : "", "problem");
    listOthers();
  }

  async function save() {
    const draft = unsaved.get(path);
    if (!draft) return;
    const problem = received(await ask(path, draft));
    if (problem) return say(`Not saved. ${problem}`, "problem");
    if (unsaved.get(path) === draft) unsaved.delete(path);
    say(unsaved.has(path) ? "" : "Saved.");
    listOthers();
  }

  reader.addEventListener("change", () => form.isConnected && (saving = saving.then(fill)));
  form.oninput = () => {
    unsaved.set(path, opinion());
    say("");
  };
  form.onchange = () => (saving = saving.then(save));
  form.onsubmit = (event) => {
    event.preventDefault();
    saving = saving.then(save);
  };
  fill();
}
