// The panel of the tiles most like a chosen one. It stays while the reader visits them.
import { pathOf, run } from "./run.js";
import { $, ask, element } from "./support.js";

let asked = 0;

export function closeSimilar() {
  asked++;
  $("similar").hidden = true;
}

/** `slide`, `model` and `row` are numbers. `visit` takes the slide and the row of a tile. */
export async function showSimilar(slide, model, row, visit) {
  const turn = ++asked;
  const tileButton = (tile) => buttonOf(tile, model, visit);
  $("similar").hidden = false;
  $("similar-to").replaceChildren(tileButton({ slide, row }));
  $("similar-tiles").replaceChildren();
  $("similar-note").textContent = "Searching…";
  const { tiles = [], note, problem } = await ask(`${pathOf(slide, model)}/similar/${row}`);
  if (turn !== asked) return;
  $("similar-note").textContent = problem ?? note;
  $("similar-note").className = problem ? "problem" : "aside";
  $("similar-tiles").replaceChildren(...tiles.map(tileButton));
  const isDocked = getComputedStyle($("similar")).position === "sticky"; // then the card must stay where it is
  if (!isDocked) $("similar").scrollIntoView({ block: "nearest" });
}

function buttonOf({ slide, row }, model, visit) {
  const { id, patient, label } = run.slides[slide];
  const picture = element("img", { src: `api/${pathOf(slide, model)}/pictures/${row}`, alt: "" });
  picture.onerror = () => picture.replaceWith(element("i", {}, "No pixels"));
  const button = element("button", {}, picture, element("small", {}, id));
  button.title = [id, patient && `patient ${patient}`, label].filter(Boolean).join(", ");
  button.onclick = () => {
    for (const other of $("similar").querySelectorAll("[aria-current]")) other.ariaCurrent = null;
    button.ariaCurrent = "true";
    visit(slide, row);
  };
  return button;
}

$("similar-close").onclick = closeSimilar;
