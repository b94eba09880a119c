// The page's state: which slide, models, layer and place. The link holds all four.
import { Card } from "./card.js";
import { FACTORS, FINE, layerNames } from "./layers.js";
import { Painting } from "./painting.js";
import { Pane } from "./pane.js";
import { loadReviews, saveAll } from "./review.js";
import { SlideList } from "./slide_list.js";
import { ask, element } from "./support.js";

const $ = (id) => document.getElementById(id);
const LINK_DELAY_MS = 200;
const modelChoices = [...$("models").children];
const panes = [];
let [slide, layer, cards, regions, opened] = [0, FINE, [], [], 0];
let leader, linkTimer, painting;

const run = await ask("overview");
if (run.problem) throw new Error(notify(run.problem));
const reviewProblem = await loadReviews();
const list = new SlideList(run, open); // last, or the link would undo an early click

function notify(...texts) {
  $("notice").textContent = texts.filter(Boolean).join(" ");
  $("notice").hidden = !$("notice").textContent;
  return $("notice").textContent;
}

const chosenModels = () => modelChoices.filter((choice) => choice.value).map((choice) => Number(choice.value));

async function open(number, place) {
  const [ticket, models] = [++opened, chosenModels()];
  list.select((slide = number), models[0]);
  const paths = [`slides/${slide}`, ...models.map((model) => `slides/${slide}/models/${model}`)];
  const [image, ...maps] = await Promise.all(paths.map((path) => ask(path)));
  if (ticket !== opened) return;
  maps.forEach((map, side) => (map.path = paths[side + 1]));
  $("correct").hidden = !maps[0].canCorrect;
  startPainting(maps[0].canCorrect && maps[0].path);

  const [{ id, label }, drawn] = [run.slides[slide], maps.filter((map) => map.tiles)];
  $("title").textContent = id;
  $("label").textContent = label && `Labelled ${label}`;
  const noMap = !image.problem && !drawn.length && "This slide has no map. Predict it with --maps all.";
  notify(image.problem ?? image.notice, noMap, reviewProblem);
  $("outlines").parentNode.hidden = !maps.some((map) => map.outline?.length);
  $("draw").disabled = $("layer").disabled = !drawn.length;
  offerLayers(drawn);
  setPaneCount(models.length);
  document.activeElement.closest("form") && document.activeElement.blur(); // which saves a comment
  cards = models.map((model, side) => new Card(run, slide, model, maps[side], panes[side]));
  for (const card of cards) card.addEventListener("change", () => leaveOut([card]));
  $("cards").replaceChildren(...cards.map((card) => card.root));
  setDrawing(false);
  restore();
  const nameOf = (side) => (run.models.length > 1 ? `${run.models[models[side]].label}: ${run.models[models[side]].answers[slide].prediction}` : "");
  await Promise.all(panes.map((pane, side) => pane.show(slide, image.width && image, maps[side], nameOf(side), place)));
  showLayer();
  showLook();
}

function setPaneCount(count) {
  while (panes.length > count) panes.pop().destroy();
  while (panes.length < count) {
    const pane = new Pane($("panes"), run.factors);
    pane.addEventListener("grab", () => (leader = pane));
    pane.addEventListener("move", () => pane === leader && follow());
    pane.addEventListener("resize", () => requestAnimationFrame(follow));
    pane.addEventListener("lost", async () => {
      const { problem } = await ask("reviews/damaged");
      if (problem) notify(problem);
    });
    pane.addEventListener("region", ({ detail }) => {
      if ($("brush").value) return painting.paint($("brush").value, detail);
      regions = [...regions, detail];
      setDrawing(false);
      leaveOut(cards);
    });
    panes.push(pane);
  }
  leader = panes[0];
}

function follow() {
  const { place } = leader;
  for (const pane of panes) if (place && pane !== leader) pane.goTo(place, true);
  writeLink();
}

function offerLayers(maps) {
  const names = layerNames(maps, run.classes);
  $("layer").replaceChildren(...[...names].map(([value, name]) => element("option", { value }, name)));
  $("layer").value = [layer, FINE, FACTORS, `score_${maps[0]?.scoreClass}`, "score"].find((key) => names.has(key));
}

function showLayer() {
  panes.forEach((pane, side) => pane.setLayer($("layer").value, side ? undefined : painting));
  writeLink();
}

/** `path` is the first model's for this slide, if its map can be corrected. */
function startPainting(path) {
  const own = (painting = path ? new Painting(path, $("reader").value.trim()) : undefined);
  [$("painted").textContent, $("undo").disabled, $("correct").dataset.path] = ["", true, path || ""];
  own?.addEventListener("change", () => {
    if (own !== painting) return;
    [$("painted").textContent, $("undo").disabled] = [own.message, !own.strokes.length];
    showLayer();
  });
}

function showLook() {
  const shown = !$("hide").checked;
  for (const pane of panes) pane.setLook(shown ? $("opacity").valueAsNumber : 0, shown && $("outlines").checked);
}

/** Draw a region to leave out if `on`, or else paint with the `brush`, if any. */
function setDrawing(on, brush = "") {
  [$("draw").ariaPressed, $("brush").value] = [on, brush];
  $("panes").classList.toggle("drawing", on || Boolean(brush));
  $("draw").textContent = on ? "Draw around it…" : "Leave out a region";
}

function leaveOut(affected) {
  for (const card of affected) card.leaveOut(regions);
  $("restore").hidden = !regions.length && !cards.some((card) => card.switchedOff.size);
}

function restore() {
  regions = [];
  for (const card of cards) card.restoreFactors();
  leaveOut(cards);
}

function writeLink() {
  clearTimeout(linkTimer);
  linkTimer = setTimeout(() => {
    const link = new URLSearchParams({ slide: run.slides[slide].id, layer });
    for (const [name, value] of Object.entries(leader.place ?? {})) link.set(name, Math.round(value));
    if (run.models.length > 1) for (const model of chosenModels()) link.append("model", run.models[model].label);
    history.replaceState(null, "", `#${link}`);
  }, LINK_DELAY_MS);
}

async function readLink() {
  clearTimeout(linkTimer);
  const link = new URLSearchParams(location.hash.slice(1));
  const models = link.getAll("model").map((label) => run.models.findIndex((model) => model.label === label));
  const [first = 0, second = ""] = models.length ? models.filter((model) => model >= 0) : [...run.models.keys()];
  [modelChoices[0].value, modelChoices[1].value, layer] = [first, second, link.get("layer") ?? layer];
  const [x, y, width] = ["x", "y", "width"].map((name) => Number(link.get(name)));
  const number = run.slides.findIndex(({ id }) => id === link.get("slide"));
  await open(Math.max(0, number), number >= 0 && width > 0 && Number.isFinite(x + y + width) && { x, y, width });
  if (number < 0 && link.has("slide")) notify(`The link's slide, ${link.get("slide")}, is not in this run.`);
}

const keys = {
  n: () => open(list.neighbour(slide, 1)),
  p: () => open(list.neighbour(slide, -1)),
  h: () => $("hide").click(),
  u: () => $("undo").click(),
  "/": () => $("search").focus(),
  r: () => formField("[value=right]")?.click(),
  w: () => formField("[value=wrong]")?.click(),
  c: () => formField("textarea")?.focus(),
  t: () => leader.readCentre(),
  d: () => leader.drawBox(),
  "+": () => leader.move(2),
  "=": () => leader.move(2),
  "-": () => leader.move(0.5),
  escape: () => setDrawing(false),
};
const arrows = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] };
const formField = (selector) => cards[panes.indexOf(leader)]?.root.querySelector(`form ${selector}`);
addEventListener("keydown", (event) => {
  const typing = event.target.matches("textarea, input[type=search], #reader");
  if (typing && event.key === "Escape") return event.target.blur();
  const step = !event.target.matches("select, [type=radio], [type=range]") && arrows[event.key];
  const wanted = step ? () => leader.move(1, ...step) : keys[event.key.toLowerCase()];
  const action = !typing && !event.ctrlKey && !event.metaKey && !event.altKey && wanted;
  if (!action) return;
  event.preventDefault(); // or a focused list would also jump to that letter
  event.stopPropagation();
  action();
}, true);
addEventListener("hashchange", readLink);
$("layer").onchange = () => {
  layer = $("layer").value;
  showLayer();
};
$("opacity").oninput = $("hide").onchange = $("outlines").onchange = showLook;
$("draw").onclick = () => setDrawing($("draw").ariaPressed !== "true");
$("brush").onchange = () => setDrawing(false, $("brush").value);
$("undo").onclick = () => painting.undo();
$("reader").addEventListener("change", () => {
  startPainting($("correct").dataset.path);
  showLayer();
});
$("restore").onclick = restore;
$("export").onclick = async (event) => {
  event.preventDefault();
  if (!(await saveAll())) notify("Some reviews are not saved, and so are not in the export. Is your name filled in?");
  element("a", { href: $("export").href, download: "" }).click();
};
$("models").onchange = () => open(slide, leader.place);
$("models").hidden = run.models.length < 2;
modelChoices[1].append(element("option", { value: "" }, "none"));
for (const choice of modelChoices) choice.append(...run.models.map(({ label }, value) => element("option", { value }, label)));
document.title = document.querySelector("h1").textContent = `pgcidl: ${run.name}`;
$("note").textContent = run.note;
await readLink();
