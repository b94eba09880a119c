// Links to another report only if its folder is where it was written. See links.py.
for (const link of document.querySelectorAll("a[data-folder]")) {
  const mark = new Image();
  mark.addEventListener("load", () => {
    link.href = `${link.dataset.folder}/report.html`;
    link.hidden = false;
  });
  mark.src = `${link.dataset.folder}/.report.svg`;
}
