// The layer of tissue types, with the legend in which they are named.
import { ask, element, swatch } from "./support.js";

let naming = Promise.resolve();
let lost = ""; // what a legend could not tell, because its slide had been left

const percent = (share) => (share > 0 && share < 0.005 ? "<1%" : `${Math.round(100 * share)}%`);

/** Wait until all typed names have been sent. Resolves to a sentence if one was lost unseen. */
export async function namesSent() {
  await naming;
  const sentence = lost;
  lost = "";
  return sentence;
}

/** The `name` and `colour` of a tile's type, or undefined if the map has no types. */
export function typeAt({ types, tiles }, row) {
  const number = types && tiles.type?.[row];
  if (!number) return undefined;
  const name = types.names[number - 1];
  return { name: name ? `Type ${number}: ${name}` : `Type ${number}`, colour: types.colours[number - 1] };
}

export function typeLayer(map) {
  const groups = map.types.colours.map((colour) => [colour, []]);
  map.tiles.type.forEach((number, row) => groups[number - 1]?.[1].push(row));
  map.typeLegend ??= legendOf(map, groups); // once, so that it keeps a name that is being typed
  return { groups, legend: [map.typeLegend], showsTypes: true };
}

function legendOf({ types, tiles, path }, groups) {
  const status = element("p", { role: "status" });
  const boxes = types.names.map((value, at) =>
    element("input", { value, maxLength: 200, autocomplete: "off", placeholder: "Name it", ariaLabel: `Name of type ${at + 1}` }),
  );
  const unsaved = new Map(); // by box: why its name is not stored, or "" while it is on its way
  let reports = 0;

  function tell(text, isProblem) {
    status.textContent = text ?? "";
    status.className = isProblem ? "problem" : "";
  }

  async function save(box, at) {
    const name = box.value;
    const answer = await ask(`${path}/types/${at + 1}`, { name: name.toWellFormed() });
    if (answer.problem) {
      unsaved.set(box, `Type ${at + 1} is not saved; Enter tries again. ${answer.problem}`);
      if (!box.isConnected) lost = `The name “${name}” is not saved. ${answer.problem}`;
    } else {
      if (box.value === name) unsaved.delete(box);
      // Others may have named types meanwhile. What this reader is typing stays.
      boxes.forEach((other, index) => {
        const isEdited = unsaved.has(other) || other.value !== (other === box ? name : types.names[index]);
        if (!isEdited) other.value = answer.names[index];
      });
      types.names = answer.names;
    }
    const problem = [...unsaved.values()].find(Boolean);
    tell(problem ?? "Saved. Writing the report…", problem);
    if (!answer.problem) awaitReport();
  }

  async function awaitReport() {
    const turn = ++reports;
    const { problem } = await ask(`${path}/report`, {});
    if (turn !== reports || unsaved.size) return;
    tell(problem ? `Saved, but the report is not written anew. ${problem}` : "Saved, also in the report.", problem);
  }

  const rows = boxes.map((box, at) => {
    box.onchange = () => {
      unsaved.set(box, "");
      tell("Saving…");
      naming = naming.then(() => save(box, at));
    };
    box.onkeydown = ({ key, isComposing }) => {
      if (key !== "Enter" || isComposing) return;
      box.blur();
      if (unsaved.get(box)) box.onchange();
    };
    const [colour, typed] = groups[at];
    const share = element("span", { className: "share" }, percent(typed.length / tiles.x.length));
    return element("div", {}, swatch(colour), element("span", {}, at + 1), box, share);
  });
  tell(types.problem, true);
  return element("div", { className: "types" }, element("b", {}, "Types, and shares of this slide"), ...rows, status);
}
