// Who is reading. Each tab keeps its own reader, and a new tab starts with the name typed last.
import { $, recall, remember } from "./support.js";

const KEY = "pgcidl-reader";
const YEAR_S = 365 * 86400;

export let reader = "";
/** It sends "change". */
export const readerEvents = new EventTarget();

/** From a cookie, because other storage is lost when the port changes. */
function lastTyped() {
  const found = new RegExp(`(?:^|; )${KEY}=([^;]*)`).exec(document.cookie);
  return decodeURIComponent(found?.[1] ?? "");
}

function setReader(name, refusal = "") {
  reader = name;
  remember(sessionStorage, KEY, name);
  $("name-problem").textContent = refusal;
  readerEvents.dispatchEvent(new Event("change"));
}

/** Go on without a name, if this one is still the reader's. */
export function refuseName(name, cause) {
  if (name === reader) setReader("", cause);
}

$("reader").addEventListener("change", () => {
  setReader($("reader").value.trim().toWellFormed());
  document.cookie = `${KEY}=${encodeURIComponent(reader)}; path=/; max-age=${YEAR_S}; samesite=strict`;
});
setReader(recall(sessionStorage, KEY) ?? lastTyped());
$("reader").value = reader;
