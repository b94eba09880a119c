// A layer is a colour for each tile, as [colour, rows] pairs, or a fine map's picture, with a legend.
import { redOf } from "./overlay.js";
import { run } from "./run.js";
import { element, signed, swatch } from "./support.js";
import { typeLayer } from "./types.js";

const DIVERGING = ["#2d004b", "#8073ac", "#f7f7f7", "#fd9e2e", "#7f3b08"];
const RISING = ["#440154", "#3b528b", "#21918c", "#5ec962", "#fde725"];
const STEPS = 33;
export const FACTORS = "factors";
export const FINE = "fine";
export const TYPES = "types";
const FINE_HEATMAP = "fine-heatmap";

/** The layers that these models' maps offer, as a Map of each one's key to its name. */
export function layerNames(maps) {
  const names = new Map();
  const isFine = maps.some((map) => map.fine);
  if (maps.some((map) => map.fine && map.tiles.factor)) names.set(FINE, "Fine map");
  if (isFine) names.set(FINE_HEATMAP, "Fine heatmap");
  if (maps.some((map) => map.tiles.factor)) names.set(FACTORS, isFine ? "Map of tiles" : "Map");
  if (maps.some(differsByClass)) {
    for (const name of run.classes) names.set(`score_${name}`, `Heatmap: ${name}`);
  } else if (maps.some((map) => map.tiles.score)) names.set("score", "Heatmap");
  if (maps.some(hasTypes)) names.set(TYPES, "Tissue types");
  return names;
}

export const hasTypes = (map) => Boolean(map?.types && map.tiles?.type);

function differsByClass({ tiles }) {
  return run.classes.some((name) => tiles[`score_${name}`].some((value, row) => value !== tiles.score[row]));
}

/** A model without factors or types shows its heatmap in their place. `preview` is as in `Painting`. */
export function layerOf(map, key, preview) {
  if (key === TYPES && hasTypes(map)) return typeLayer(map);
  if (!map.tiles.score) return undefined;
  const showsFactors = [FACTORS, FINE].includes(key) && map.tiles.factor;
  return showsFactors ? factorLayer(map, key === FINE && map.fine, preview) : heatmapLayer(map, key);
}

/** The factor of one cell in a fine map's picture. */
export function factorAt(picture, column, row) {
  const context = new OffscreenCanvas(1, 1).getContext("2d");
  context.drawImage(picture, -column, -row);
  const [red] = context.getImageData(0, 0, 1, 1).data;
  return run.factors.find(({ colour }) => redOf(colour) === red);
}

/** Each picture is fetched once, so that the map does not blink when a preview goes. */
function finePicture(map, name) {
  map.pictures ??= {};
  map.pictures[name] ??= element("img", { src: `api/${map.path}/fine/${name}` });
  return map.pictures[name];
}

function factorLayer(map, isFine, preview) {
  const isDrawn = ({ key }) => preview || map.factors[key].tiles || map.factors[key].area_mm2;
  const legend = run.factors.filter(isDrawn).map(({ name, colour }) => element("div", {}, swatch(colour), name));
  const contours = run.factors.map(({ colour }) => colour);
  const isHatched = map.isUnsure && !preview;
  if (isHatched) legend.push(element("div", {}, "Hatched: the answer is unsure"));
  if (preview) legend.unshift(element("b", {}, "Preview of your corrections"));
  const layer = { contours, isHatched, legend, preview };
  if (isFine) return { ...layer, picture: preview?.picture ?? finePicture(map, "factors"), cell: map.fine.cell };
  return { ...layer, groups: grouped(preview?.tiles ?? map.tiles.factor, contours) };
}

function heatmapLayer(map, key) {
  const isFine = map.fine && [FINE, FINE_HEATMAP].includes(key);
  const name = key.startsWith("score_") ? key.slice("score_".length) : map.scoreClass;
  const values = map.tiles[`score_${name}`];
  const { top, threshold } = map;
  const low = map.signed ? -top : 0;
  const stops = map.signed ? DIVERGING : RISING;
  const ends = map.signed ? [`${signed(low)} ${map.poles[0]}`, `${map.poles[1]} ${signed(top)}`] : ["0", signed(top)];
  const isMarked = threshold !== null && name === map.scoreClass;
  const mark = isMarked ? [element("i", { style: `left:${(100 * (threshold - low)) / (top - low)}%` })] : [];
  const title = map.isEvidence && name !== map.scoreClass ? `Evidence for ${name}` : map.scoreName;
  const legend = [
    isFine ? map.fine.name : title,
    element("div", { className: "ramp", style: `background:linear-gradient(to right,${stops})` }, ...mark),
    element("div", { className: "ends" }, ...ends.map((text) => element("span", {}, text))),
    ...(isMarked ? ["The line is the answer's threshold"] : []),
  ];
  if (isFine) return { picture: finePicture(map, "score"), cell: map.fine.cell, legend, values };
  const steps = values.map((value) => Math.round(Math.min(1, Math.max(0, (value - low) / (top - low))) * (STEPS - 1)));
  return { groups: grouped(steps, ramp(stops)), legend, values };
}

function grouped(indices, colours) {
  const groups = colours.map((colour) => [colour, []]);
  indices.forEach((index, row) => groups[index][1].push(row));
  return groups;
}

function ramp(stops) {
  const channel = (stop, at) => parseInt(stops[stop].slice(at, at + 2), 16);
  return Array.from({ length: STEPS }, (_, step) => {
    const place = (step / (STEPS - 1)) * (stops.length - 1);
    const share = place % 1;
    return `rgb(${[1, 3, 5].map((at) => channel(Math.floor(place), at) * (1 - share) + channel(Math.ceil(place), at) * share)})`;
  });
}
