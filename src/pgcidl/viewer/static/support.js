/** A new element. Strings become text nodes, so a user's words are never read as markup. */
export function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

export const fromTemplate = (id) => document.getElementById(id).content.firstElementChild.cloneNode(true);

export const swatch = (colour) => element("i", { className: "swatch", style: `background:${colour}` });

export const signed = (value) => (value > 0 ? "+" : "") + Number(value.toPrecision(3));

/** The server's answer, or `{problem}`. With a `body`, the request is a POST. */
export async function ask(path, body) {
  try {
    const response = await fetch(`api/${path}`, body && { method: "POST", body: JSON.stringify(body) });
    return response.ok ? await response.json() : { problem: await response.text() };
  } catch {
    return { problem: "The viewer does not answer. Is pgcidl view still running?" };
  }
}
