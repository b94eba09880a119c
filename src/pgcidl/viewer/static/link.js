// The part of the address after #, which holds the slide, the models, the layer and the place.
import { run } from "./run.js";

const DELAY_MS = 200;
let timer;

/** Write it once things have come to rest. `view` gives the state of then. */
export function writeLink(view) {
  clearTimeout(timer);
  timer = setTimeout(() => {
    const { slide, models, layer, place } = view();
    const link = new URLSearchParams({ slide: run.slides[slide].id, layer });
    for (const [name, value] of Object.entries(place ?? {})) link.set(name, Math.round(value));
    if (run.models.length > 1) for (const model of models) link.append("model", run.models[model].label);
    history.replaceState(null, "", `#${link}`);
  }, DELAY_MS);
}

/** The link's state. `unknown` is its slide's id, if this run has no such slide. */
export function readLink() {
  clearTimeout(timer);
  const link = new URLSearchParams(location.hash.slice(1));
  const named = link.getAll("model").map((label) => run.models.findIndex((model) => model.label === label));
  const models = named.length ? named.filter((model) => model >= 0) : [...run.models.keys()];
  const layer = link.get("layer");
  const slide = run.slides.findIndex(({ id }) => id === link.get("slide"));
  if (slide < 0) return { slide: 0, models, layer, unknown: link.get("slide") };
  const [x, y, width] = ["x", "y", "width"].map((name) => Number(link.get(name)));
  const hasPlace = width > 0 && Number.isFinite(x + y + width);
  return { slide, models, layer, place: hasPlace ? { x, y, width } : undefined };
}
