// Which slides a query finds. A number is matched as a whole, so that 9 does not find 19.

const folded = (text) => text.normalize("NFKC").toLowerCase().trim().replace(/\s+/g, " ");

function patternOf(word, wholeNumbers) {
  const escaped = word.replace(/[.*+?^${}()|[\]\\]/g, "\\$&");
  const start = /^\d/.test(word) ? "(?<!\\d)0*" : "";
  const end = wholeNumbers && /^\d+$/.test(word) ? "(?!\\d)" : "";
  return new RegExp(start + escaped + end);
}

/**
 * Each slide's rank, the lowest first, or undefined if it is not found. A slide has an `id`, a
 * `patient`, a `site`, a `file`, and more `text`. Its id ranks before its patient, and that before the rest.
 */
export function ranks(query, slides) {
  const wanted = folded(query);
  const isNamed = ({ patient, site }) => [`patient ${patient}`, `site ${site}`].map(folded).includes(wanted);
  const named = slides.map((slide) => (slide.patient || slide.site) && isNamed(slide));
  if (wanted.includes(" ") && named.some(Boolean)) return named.map((isFound) => (isFound ? 0 : undefined));

  const texts = slides.map((slide) => folded(Object.values(slide).join(" ")));
  const matching = (wholeNumbers) => {
    const patterns = wanted.split(" ").map((word) => patternOf(word, wholeNumbers));
    return texts.map((text) => patterns.every((pattern) => pattern.test(text)));
  };
  let found = matching(true);
  if (!found.some(Boolean)) found = matching(false); // a number may be only half typed
  return slides.map(({ id, file, patient, site }, slide) => {
    if (!found[slide]) return undefined;
    const exact = [id, file, patient, site].findIndex((name) => wanted && folded(name) === wanted);
    return exact >= 0 ? exact : 4;
  });
}
