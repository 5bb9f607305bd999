"use strict";

// Arriving from a search. Sphinx's own marking rewrites the page's text, even inside figures and
// equations, and marks each "k" of "split-K". This paints over the prose and code, and prefers the
// whole phrase.
SphinxHighlight.highlightSearchWords = () => {
  const query = localStorage.getItem("sphinx_highlight_terms") ?? "";
  localStorage.removeItem("sphinx_highlight_terms");
  const words = query.match(/[\p{L}\p{N}_]+/gu);
  if (!words || !CSS.highlights) return;
  let found = rangesOf(words.join("[\\s.-]+"));
  if (!found.length) found = words.filter((word) => word.length > 2).flatMap(rangesOf);
  CSS.highlights.set("search", new Highlight(...found));
};
SphinxHighlight.hideSearchWords = () => CSS.highlights?.delete("search");

// From a folder, a browser refuses to fetch the pages that the results would quote.
DOCUMENTATION_OPTIONS.SHOW_SEARCH_SUMMARY = location.protocol !== "file:";

function rangesOf(pattern) {
  const start = new RegExp(`(?<![\\p{L}\\p{N}])${pattern}`, "giu");
  const texts = document.createTreeWalker(document.querySelector("article"), NodeFilter.SHOW_TEXT);
  const ranges = [];
  for (let text; (text = texts.nextNode()); ) {
    if (text.parentElement.closest(".ce-figure, svg, math")) continue;
    for (const match of text.data.matchAll(start)) {
      const range = new Range();
      range.setStart(text, match.index);
      range.setEnd(text, match.index + match[0].length);
      ranges.push(range);
    }
  }
  return ranges;
}

// Sphinx scores each word apart, so any title with a "k" in it would rank first for "split-K".
function preferWholePhrase() {
  const plain = (text) => text.toLowerCase().match(/[\p{L}\p{N}_]+/gu)?.join(" ") ?? "";
  const phrase = plain(new URLSearchParams(location.search).get("q") ?? "");
  if (!phrase.includes(" ")) return;
  Scorer.score = ([, title, , , score]) => score + (plain(title).includes(phrase) ? 50 : 0);
}

// Called by the script that lies beside each notebook.
function saveNotebook(name, text) {
  const href = URL.createObjectURL(new Blob([text], { type: "application/x-ipynb+json" }));
  Object.assign(document.createElement("a"), { href, download: name }).click();
}

function enlarge(picture) {
  const dialog = Object.assign(document.createElement("dialog"), { className: "enlarged" });
  dialog.append(Object.assign(new Image(), { src: picture.src, alt: picture.alt }));
  dialog.onclick = () => dialog.close();
  // Sphinx takes Escape for itself, which would keep the dialog open.
  dialog.onkeydown = (event) => ["Escape", "Enter"].includes(event.key) ? dialog.close() : undefined;
  dialog.onclose = () => dialog.remove();
  document.body.append(dialog);
  dialog.showModal();
}

// On a phone, three columns of prose would each be a word wide. The style sheet sets such a table
// as one block for each row, in which each cell needs its heading.
function prepareToStack(table) {
  const headings = [...table.querySelectorAll("thead th")].map((th) => th.textContent.trim());
  const cells = [...table.querySelectorAll("tbody td")];
  const isProse = (cell) => cell.cellIndex > 0 && cell.textContent.trim().split(/\s+/).length > 6;
  if (headings.length < 3 || !cells.some(isProse)) return;
  table.classList.add("wordy");
  for (const cell of cells) cell.dataset.heading = headings[cell.cellIndex];
}

// A phone shows no scroll bar, so whatever goes on past its right edge fades out there.
function fadeWhileCutOff(box) {
  const update = () =>
    box.classList.toggle("cut-off", box.scrollWidth - box.clientWidth - box.scrollLeft > 4);
  box.addEventListener("scroll", update);
  new ResizeObserver(update).observe(box);
}

document.addEventListener("DOMContentLoaded", () => {
  if (globalThis.Scorer) preferWholePhrase();
  document.querySelectorAll("article :is(.table-wrapper, .output, div.math, pre)").forEach(fadeWhileCutOff);
  document.querySelectorAll("article table.docutils").forEach(prepareToStack);
  for (const picture of document.querySelectorAll("article img")) {
    picture.tabIndex = 0;
    picture.onclick = () => enlarge(picture);
    picture.onkeydown = (event) => event.key === "Enter" ? enlarge(picture) : undefined;
  }
  // From a folder, a browser ignores `download` and shows the notebook's JSON.
  if (location.protocol !== "file:") return;
  for (const link of document.querySelectorAll("a.notebook")) {
    link.onclick = (event) => {
      event.preventDefault();
      const src = link.href.replace(/ipynb$/, "js");
      document.head.append(Object.assign(document.createElement("script"), { src }));
    };
  }
});
