// The page's state: which slide, models, layer and place are shown, and the controls that change it.
import { Card } from "./card.js";
import { Drawing } from "./drawing.js";
import { FACTORS, FINE, TYPES, hasTypes, layerNames } from "./layers.js";
import { readLink, writeLink } from "./link.js";
import { Painting } from "./painting.js";
import { Pane } from "./pane.js";
import { pathOf, run } from "./run.js";
import { saveAll } from "./saving.js";
import { closeSimilar, showSimilar } from "./similar.js";
import { SlideList } from "./slide_list.js";
import { $, ask, element, notify } from "./support.js";
import { namesSent } from "./types.js";

const ARROWS = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] };
const modelChoices = [...$("models").children];
const panes = [];
let slide = 0;
let layer = FINE;
let cards = []; // none while a slide is being opened
let drawing;
let leader; // the pane that the others follow
let judged = 0; // the side whose form the keys fill in
let showing = new AbortController(); // aborts when the slide is left
let earlyKey = "";

const [damaged] = await Promise.all([ask("reviews/damaged"), saveAll()]);
const damage = damaged.length && `These files in reviews/ are damaged, and are passed over: ${damaged.join(", ")}.`;
const list = new SlideList(open); // last, or the link would undo an early click

const chosenModels = () => modelChoices.filter((choice) => choice.value).map((choice) => Number(choice.value));
const updateLink = () => writeLink(() => ({ slide, models: chosenModels(), layer, place: leader?.place }));

/** Resolves to whether the slide is shown, and was not left before that. */
async function open(number, place) {
  const signal = leave();
  const models = chosenModels();
  slide = number;
  list.select(slide, models[0]);
  const { id, truth, patient, site } = run.slides[slide];
  $("title").textContent = `Opening ${id}…`;
  const lostName = await namesSent(); // or the new legend might have an old name
  const paths = [`slides/${slide}`, ...models.map((model) => pathOf(slide, model))];
  const [image, ...maps] = await Promise.all(paths.map((path) => ask(path)));
  if (signal.aborted) return false;
  maps.forEach((map, side) => (map.path = paths[side + 1]));

  $("title").textContent = id;
  $("origin").textContent = [patient && `Patient ${patient}`, site && `Site ${site}`].filter(Boolean).join(" · ");
  $("label").textContent = truth;
  const drawn = maps.filter((map) => map.tiles);
  const cause = run.hasAnswers ? "This slide has no map. Predict it with --maps all." : maps[0].problem;
  const whyNoMap = maps.find((map) => map.whyNoMap)?.whyNoMap;
  const noMap = whyNoMap ?? (!image.problem && !drawn.length && cause);
  notify(earlyKey, lostName, image.problem ?? image.notice, noMap, damage);
  $("outlines").parentNode.hidden = !maps.some((map) => map.outline?.length);
  $("draw").disabled = !drawn.length;
  $("brush").hidden = !maps[0].canCorrect;
  for (const hint of document.querySelectorAll(".of-types")) hint.hidden = !maps.some(hasTypes);
  offerLayers(drawn);
  setPaneCount(models.length);
  if (run.hasAnswers) showCards(models, maps, signal);
  startDrawing(maps[0].canCorrect ? new Painting(slide, models[0], signal) : undefined, signal);
  const pixels = image.problem ? undefined : image;
  await Promise.all(panes.map((pane, side) => pane.show(slide, pixels, maps[side], titleOf(models[side]), place)));
  if (signal.aborted) return false;
  showLayer();
  showLook();
  return true;
}

/** Go to a tile of the model on this side. */
async function visit(side, number, row) {
  const isShown = number === slide && drawing;
  if (isShown || (await open(number))) panes[side].flyTo(row);
}

/** Put the shown slide away, so that nothing meant for the next one goes to it. Returns the next's signal. */
function leave() {
  if (document.activeElement.closest("form, .legend")) document.activeElement.blur(); // which saves a comment or a name
  for (const pane of panes) pane.clear(); // which ends a stroke
  showing.abort();
  showing = new AbortController();
  cards = [];
  drawing = undefined;
  earlyKey = "";
  for (const part of ["cards", "origin", "label"]) $(part).replaceChildren();
  setTool(false);
  showDrawing();
  return showing.signal;
}

function titleOf(model) {
  const { label, answers } = run.models[model];
  return run.models.length > 1 ? `${label}: ${answers[slide].prediction}` : "";
}

function showCards(models, maps, signal) {
  cards = models.map((model, side) => new Card(slide, model, maps[side], panes[side], signal));
  cards.forEach((card, side) => {
    card.addEventListener("change", () => leaveOut([card]));
    for (const type of ["pointerdown", "focusin"]) card.root.addEventListener(type, () => judge(side));
  });
  $("cards").replaceChildren(...cards.map((card) => card.root));
  judge(Math.min(judged, cards.length - 1));
}

function setPaneCount(count) {
  while (panes.length > count) panes.pop().destroy();
  while (panes.length < count) panes.push(newPane(panes.length));
  leader = panes[0];
}

function newPane(side) {
  const pane = new Pane($("panes"));
  pane.root.addEventListener("pointermove", () => judge(side));
  pane.addEventListener("grab", () => {
    leader = pane;
    judge(side);
  });
  pane.addEventListener("move", () => pane === leader && follow());
  pane.addEventListener("resize", () => requestAnimationFrame(follow));
  pane.addEventListener("lost", async () => {
    const { problem } = await ask("reviews/damaged");
    if (problem) notify(problem);
  });
  pane.addEventListener("pick", ({ detail }) => {
    showSimilar(slide, chosenModels()[side], detail, (number, row) => visit(side, number, row));
  });
  pane.addEventListener("region", ({ detail }) => {
    const factor = $("brush").value;
    drawing.add({ factor, ring: detail });
    if (factor) showMap();
    else setTool(false);
  });
  return pane;
}

function follow() {
  const { place } = leader;
  for (const pane of panes) if (place && pane !== leader) pane.goTo(place, true);
  updateLink();
}

function judge(side) {
  judged = side;
  for (const parts of [panes, cards]) {
    parts.forEach(({ root }, at) => root.classList.toggle("judged", parts.length > 1 && at === side));
  }
}

/** A field of the judged model's form, brought into view. There is none while a slide is being opened. */
function formField(selector) {
  if (run.hasAnswers && !cards.length) earlyKey = "The slide was not shown yet, so your key gave no verdict or comment.";
  const form = cards[judged]?.root.querySelector("form");
  form?.scrollIntoView({ block: "nearest" });
  return form?.querySelector(selector);
}

function offerLayers(maps) {
  const names = layerNames(maps);
  const liked = [layer, FINE, FACTORS, `score_${maps[0]?.scoreClass}`, "score", TYPES];
  $("layer").replaceChildren(...[...names].map(([value, name]) => element("option", { value }, name)));
  $("layer").value = liked.find((key) => names.has(key));
  $("layer").disabled = !names.size;
}

function showLayer() {
  panes.forEach((pane, side) => pane.setLayer($("layer").value, side ? undefined : drawing?.painting?.preview));
  updateLink();
}

/** Show the map of factors, which is the layer that a stroke changes. */
function showMap() {
  if (![FINE, FACTORS].includes($("layer").value)) {
    layer = FINE;
    $("layer").value = $("layer").querySelector(`[value=${FINE}]`) ? FINE : FACTORS;
    showLayer();
  }
  $("hide").checked = false;
  showLook();
}

function showLook() {
  const isShown = !$("hide").checked;
  const opacity = isShown ? $("opacity").valueAsNumber : 0;
  for (const pane of panes) pane.setLook({ opacity, hasOutline: isShown && $("outlines").checked, hasMarks: isShown });
}

function startDrawing(painting, signal) {
  drawing = new Drawing(slide, painting);
  drawing.addEventListener("change", () => leaveOut(cards));
  let preview;
  const followPainting = () => {
    if (preview !== painting.preview) showLayer();
    preview = painting.preview;
    showDrawing();
  };
  painting?.addEventListener("change", followPainting, { signal });
  leaveOut(cards);
}

function showDrawing() {
  const { text = "", isProblem } = drawing?.painting?.status ?? {};
  if ($("painted").textContent !== text) $("painted").textContent = text; // or a screen reader repeats it
  $("painted").className = isProblem ? "problem" : "";
  $("painted").ariaBusy = Boolean(drawing?.painting?.isWorking);
  $("undo").disabled = !drawing?.last;
  $("undo").title = drawing?.last ? `Take back the last ${drawing.last}` : "";
  $("redo").disabled = !drawing?.canRedo;
  $("restore").hidden = !drawing?.regions.length && !cards.some((card) => card.switchedOff.size);
  for (const pane of panes) pane.setStrokes(drawing?.strokes ?? []);
}

/** Draw a region to leave out if `isLeavingOut`, or else paint with the `brush`, if any. */
function setTool(isLeavingOut, brush = "") {
  $("draw").ariaPressed = isLeavingOut;
  $("draw").textContent = isLeavingOut ? "Draw around it…" : "Leave out a region";
  $("brush").value = brush;
  $("panes").classList.toggle("drawing", isLeavingOut || Boolean(brush));
}

function leaveOut(affected) {
  for (const card of affected) card.leaveOut(drawing.regions);
  showDrawing();
}

function escape() {
  if ($("panes").classList.contains("drawing")) setTool(false);
  else if (!$("similar").hidden) closeSimilar();
  else list.clearSearch();
  for (const pane of panes) pane.cover();
}

async function followLink() {
  const link = readLink();
  closeSimilar(); // its tiles may be another model's
  modelChoices[0].value = link.models[0] ?? 0;
  modelChoices[1].value = link.models[1] ?? "";
  layer = link.layer ?? layer;
  await open(link.slide, link.place);
  if (link.unknown) notify(`The link's slide, ${link.unknown}, is not in this run.`);
}

const keys = {
  n: () => open(list.neighbour(slide, 1)),
  p: () => open(list.neighbour(slide, -1)),
  h: () => $("hide").click(),
  u: () => $("undo").click(),
  y: () => $("redo").click(),
  "/": () => $("search").focus(),
  r: () => formField("[value=right]")?.click(),
  w: () => formField("[value=wrong]")?.click(),
  c: () => formField("textarea")?.focus(),
  t: () => leader?.readCentre(),
  s: () => leader?.pickCentre(),
  d: () => leader?.drawBox(),
  "+": () => leader?.move(2),
  "=": () => leader?.move(2),
  "-": () => leader?.move(0.5),
  escape,
};

function actionOf({ key, target, ctrlKey, metaKey, altKey }) {
  if (target.matches("textarea, #search, #reader, .types input")) {
    if (key !== "Escape") return undefined;
    return () => {
      if (target.id === "search") list.clearSearch();
      target.blur();
    };
  }
  if (ctrlKey || metaKey || altKey) return undefined;
  if (!ARROWS[key]) return keys[key.toLowerCase()];
  return target.matches("select, [type=radio], [type=range]") ? undefined : () => leader?.move(1, ...ARROWS[key]);
}

addEventListener("keydown", (event) => {
  const action = actionOf(event);
  if (!action) return;
  event.preventDefault(); // or a focused list would also jump to that letter
  event.stopPropagation();
  action();
}, true);
addEventListener("hashchange", followLink);
$("layer").onchange = () => {
  layer = $("layer").value;
  showLayer();
};
$("opacity").oninput = showLook;
$("hide").onchange = showLook;
$("outlines").onchange = showLook;
$("draw").onclick = () => setTool($("draw").ariaPressed !== "true");
$("brush").onchange = () => setTool(false, $("brush").value);
$("undo").onclick = () => drawing.undo();
$("redo").onclick = () => drawing.redo();
$("restore").onclick = () => {
  for (const card of cards) card.restoreFactors();
  drawing.clearRegions();
};
$("export").onclick = async (event) => {
  event.preventDefault();
  if (!(await saveAll())) notify("Some changes are not saved, and so are not in the export. Is your name filled in?");
  element("a", { href: $("export").href, download: "" }).click();
};
$("models").onchange = () => {
  closeSimilar();
  open(slide, leader?.place);
};
$("models").hidden = run.models.length < 2;
modelChoices[1].append(element("option", { value: "" }, "none"));
for (const choice of modelChoices) choice.append(...run.models.map(({ label }, value) => element("option", { value }, label)));
document.body.classList.toggle("explored", !run.hasAnswers);
document.title = `pgcidl: ${run.name}`;
document.querySelector("h1").textContent = document.title;
$("note").textContent = run.note;
await followLink();
