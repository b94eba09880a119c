// A layer is a colour for each tile, as [colour, rows] pairs, or a fine map's picture, with a legend.
import { element, signed, swatch } from "./support.js";

const DIVERGING = ["#2d004b", "#8073ac", "#f7f7f7", "#fd9e2e", "#7f3b08"];
const RISING = ["#440154", "#3b528b", "#21918c", "#5ec962", "#fde725"];
const STEPS = 33;
export const [FACTORS, FINE, FINE_HEATMAP] = ["factors", "fine", "fine-heatmap"];

/** The layers that these models' maps offer, as a Map of each one's key to its name. */
export function layerNames(maps, classes) {
  const names = new Map();
  const isFine = maps.some((map) => map.fine);
  if (maps.some((map) => map.fine && map.tiles.factor)) names.set(FINE, "Fine map");
  if (isFine) names.set(FINE_HEATMAP, "Fine heatmap");
  if (maps.some((map) => map.tiles.factor)) names.set(FACTORS, isFine ? "Map of tiles" : "Map");
  if (maps.some((map) => differsByClass(map, classes))) {
    for (const name of classes) names.set(`score_${name}`, `Heatmap: ${name}`);
  } else if (maps.length) names.set("score", "Heatmap");
  return names;
}

function differsByClass({ tiles }, classes) {
  return classes.some((name) => tiles[`score_${name}`].some((value, row) => value !== tiles.score[row]));
}

/** A model without factors shows its heatmap in their place. `preview` has corrected tiles' factors. */
export function layerOf(map, key, factors, preview) {
  const fine = (name) => ({ picture: element("img", { src: `api/${map.path}/fine/${name}` }), cell: map.fine.cell });
  if ([FACTORS, FINE].includes(key) && map.tiles.factor) {
    const isDrawn = ({ key }) => preview || map.factors[key].tiles || map.factors[key].area_mm2;
    const legend = factors.filter(isDrawn).map(({ name, colour }) => element("div", {}, swatch(colour), name));
    const contours = factors.map(({ colour }) => colour);
    const isHatched = map.isUnsure && !preview;
    if (isHatched) legend.push(element("div", {}, "Hatched: the answer is unsure"));
    if (key === FINE && map.fine && !preview) return { ...fine("factors"), contours, isHatched, legend };
    if (preview) legend.unshift(element("b", {}, "Preview of your corrections"));
    return { groups: grouped(preview ?? map.tiles.factor, contours), contours, isHatched, legend };
  }
  const isFine = map.fine && [FINE, FINE_HEATMAP].includes(key);
  const name = key.startsWith("score_") ? key.slice("score_".length) : map.scoreClass;
  const values = map.tiles[`score_${name}`];
  const { top, threshold } = map;
  const [low, stops] = map.signed ? [-top, DIVERGING] : [0, RISING];
  const steps = values.map((v) => Math.round(Math.min(1, Math.max(0, (v - low) / (top - low))) * (STEPS - 1)));
  const ends = map.signed ? [`${signed(low)} ${map.poles[0]}`, `${map.poles[1]} ${signed(top)}`] : ["0", signed(top)];
  const isMarked = threshold !== null && name === map.scoreClass;
  const mark = isMarked ? [element("i", { style: `left:${(100 * (threshold - low)) / (top - low)}%` })] : [];
  const legend = [
    isFine ? map.fine.name : map.isEvidence && name !== map.scoreClass ? `Evidence for ${name}` : map.scoreName,
    element("div", { className: "ramp", style: `background:linear-gradient(to right,${stops})` }, ...mark),
    element("div", { className: "ends" }, ...ends.map((text) => element("span", {}, text))),
    ...(isMarked ? ["The line is the answer's threshold"] : []),
  ];
  return { ...(isFine ? fine("score") : { groups: grouped(steps, ramp(stops)) }), legend, values };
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
    const [before, after, share] = [Math.floor(place), Math.ceil(place), place % 1];
    return `rgb(${[1, 3, 5].map((at) => channel(before, at) * (1 - share) + channel(after, at) * share)})`;
  });
}
