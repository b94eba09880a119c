export const $ = (id) => document.getElementById(id);

/** A new element. Strings become text nodes, so a user's words are never read as markup. */
export function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

export const fromTemplate = (id) => $(id).content.firstElementChild.cloneNode(true);

export const swatch = (colour) => element("i", { className: "swatch", style: `background:${colour}` });

export const signed = (value) => (value > 0 ? "+" : "") + Number(value.toPrecision(3));

export const counted = (count, noun) => `${count} ${noun}${count === 1 ? "" : "s"}`;

/** The server's answer, or `{problem}`. With a `body`, the request is a POST. */
export async function ask(path, body) {
  try {
    const response = await fetch(`api/${path}`, body && { method: "POST", body: JSON.stringify(body) });
    return response.ok ? await response.json() : { problem: await response.text() };
  } catch {
    return { problem: "The viewer does not answer. Is pgcidl view still running?" };
  }
}

/** Keep a value in the browser's storage. If that is full, the page still has it in memory. */
export function remember(storage, key, value) {
  try {
    storage.setItem(key, JSON.stringify(value));
  } catch {
    storage.removeItem(key); // an older value must not come back in its place
  }
}

export const recall = (storage, key) => JSON.parse(storage.getItem(key));

/** Show these texts above the slide, or nothing. */
export function notify(...texts) {
  $("notice").textContent = texts.filter(Boolean).join(" ");
  $("notice").hidden = !$("notice").textContent;
}
