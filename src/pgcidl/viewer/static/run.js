// The viewed folder: its slides, models and factors.
import { ask, notify } from "./support.js";

export const run = await ask("overview");
if (run.problem) {
  notify(run.problem);
  throw new Error(run.problem);
}

/** The server's path for a model's answer on a slide. Both are numbers. */
export const pathOf = (slide, model) => `slides/${slide}/models/${model}`;
