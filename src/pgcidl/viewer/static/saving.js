// What readers have saved, and the changes that are not saved yet. The browser keeps each change,
// also over a reload or a new start of the viewer, until the server has stored it.
import { reader, readerEvents, refuseName } from "./reader.js";
import { pathOf, run } from "./run.js";
import { $, ask, counted, recall, remember } from "./support.js";

const RETRY_MS = 3000;
const PREFIX = `pgcidl-unsaved/${run.key}/`;
const NOTHING_SAVED = { reviews: [], paintedByAny: [], painted: [], training: null };

/** The server's answer on all `reviews`, by model, and on this reader's strokes. */
export let progress = NOTHING_SAVED;
/**
 * The changes in their order. Each has a `kind`, "review" or "corrections", a `slide` id, a `model`
 * label, its `reader` if known yet, the request's `body`, and any `problem` of the last try.
 */
let unsaved = [localStorage, sessionStorage].flatMap(storedChanges).sort((a, b) => a.order - b.order);
/** It sends "change", and before that "saved" with a change and the server's answer. */
export const savingEvents = new EventTarget();
let queue = Promise.resolve();
let retry;

function storedChanges(storage) {
  const keys = Object.keys(storage).filter((key) => key.startsWith(PREFIX));
  return keys.map((key) => recall(storage, key));
}

/** A change without a name stays with its tab, so that no other reader's name gets onto it. */
function store(change) {
  remember(change.reader ? localStorage : sessionStorage, change.key, change);
  (change.reader ? sessionStorage : localStorage).removeItem(change.key);
}

function drop(key) {
  unsaved = unsaved.filter((change) => change.key !== key);
  localStorage.removeItem(key);
  sessionStorage.removeItem(key);
}

/** This reader's unsaved changes of one kind, on the slide with this id. */
export function unsavedOn(kind, slide) {
  return unsaved.filter((change) => change.kind === kind && change.slide === slide && change.reader === reader);
}

/** Take a change, which `saveAll` will send. It may take the place of an `earlier` one. */
export function keep(change, earlier) {
  const key = PREFIX + crypto.randomUUID();
  const order = Math.max(Date.now(), (unsaved.at(-1)?.order ?? 0) + 1);
  unsaved.push({ ...change, key, order, reader, problem: earlier?.problem });
  store(unsaved.at(-1));
  if (earlier) drop(earlier.key);
  announce();
}

/** Why some changes are not saved, or "" if they are only waiting for their turn. */
export function causeOf(changes) {
  if (changes.some((change) => !change.reader)) return "Type your name, to save under it.";
  return changes.find((change) => change.problem)?.problem ?? "";
}

/** Run a job after all earlier ones, so that the last answer is the newest. */
export function inTurn(job) {
  queue = queue.then(job);
  return queue;
}

/** Send all changes, and fetch the progress. Resolves to whether nothing is left unsaved. */
export function saveAll() {
  return inTurn(async () => {
    const stuck = new Set(); // later changes of the same thing must not overtake one that failed
    for (const change of unsaved.filter((change) => change.reader)) {
      const thing = JSON.stringify([change.kind, change.slide, change.reader]);
      if (unsaved.includes(change) && !stuck.has(thing) && !(await send(change))) stuck.add(thing);
    }
    const asking = reader;
    receive(asking, await ask("progress", { reader: asking }));
    announce();
    clearTimeout(retry);
    if (unsaved.some((change) => change.reader)) retry = setTimeout(saveAll, RETRY_MS);
    return !unsaved.length;
  });
}

/** Resolves to whether the change was stored. */
async function send(change) {
  const slide = run.slides.findIndex(({ id }) => id === change.slide);
  const model = run.models.findIndex(({ label }) => label === change.model);
  const answer = await ask(`${pathOf(slide, model)}/${change.kind}`, { reader: change.reader, ...change.body });
  if (answer.isNameRefused) {
    const refused = change.reader;
    refuseName(refused, answer.problem);
    rename(refused, reader);
  } else if (answer.problem) {
    change.problem = answer.problem;
  } else {
    drop(change.key);
    if (change.kind === "review") receive(change.reader, answer);
    savingEvents.dispatchEvent(new CustomEvent("saved", { detail: { change, answer } }));
  }
  announce();
  return !answer.problem;
}

function receive(asking, answer) {
  if (answer.isNameRefused) refuseName(asking, answer.problem);
  if (!answer.problem && asking === reader) progress = { ...NOTHING_SAVED, ...answer };
}

function rename(before, after) {
  for (const change of unsaved.filter((change) => change.reader === before)) {
    change.reader = after;
    store(change);
  }
}

function announce() {
  const cause = causeOf(unsaved);
  const kept = `This browser keeps ${counted(unsaved.length, "unsaved change")}, and will save all when it can.`;
  $("unsaved").textContent = cause && `${kept} ${cause}`;
  savingEvents.dispatchEvent(new Event("change"));
}

readerEvents.addEventListener("change", () => {
  const reviews = progress.reviews.map((ofModel) => ofModel.map((review) => ({ ...review, isMine: false })));
  progress = { ...NOTHING_SAVED, reviews, paintedByAny: progress.paintedByAny };
  rename("", reader);
  announce();
  saveAll();
});
addEventListener("storage", ({ key, newValue }) => {
  if (newValue !== null) return;
  unsaved = unsaved.filter((change) => change.key !== key); // a tab with a newer link has saved it
  announce();
});
addEventListener("focus", saveAll); // another tab may have saved
addEventListener("beforeunload", (event) => unsaved.length && event.preventDefault());
