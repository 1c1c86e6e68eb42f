// What the theme leaves undone: fitting a phone, and search results that lead to the passage.

function fitEquations() {
  for (const block of document.querySelectorAll("article div.math")) {
    block.style.fontSize = "";
    const share = block.clientWidth / block.querySelector("mjx-math")?.offsetWidth;
    if (share < 1) block.style.fontSize = `${Math.max(70, Math.floor(96 * share))}%`; // then it scrolls
  }
}

// A table that is too wide for the page becomes a labelled block for each row: see book.css.
function fitTables() {
  for (const table of document.querySelectorAll("article table:has(thead)")) {
    const names = [...table.tHead.rows[0].cells].map((cell) => cell.textContent.replace(/\\[()]/g, ""));
    for (const cell of table.querySelectorAll("td")) {
      const isTitle = cell.cellIndex === 0 && isNaN(cell.textContent); // a bare number needs its column's name
      cell.dataset.label ??= isTitle ? "" : names[cell.cellIndex].trim();
    }
    table.classList.remove("capnb-wide");
    const cramped = innerWidth < 500 && names.length > 4;
    table.classList.toggle("capnb-wide", cramped || table.offsetWidth > table.parentElement.clientWidth + 1);
  }
}

function fit() {
  fitEquations();
  fitTables();
}

// The passage of a page that has most of the words, as the reader would see it. Prose beats code.
function bestPassage(page, words) {
  const article = new DOMParser().parseFromString(page, "text/html").querySelector("article");
  article.querySelectorAll("script, style, details, .headerlink, .capnb-explorer, div.math").forEach((node) => node.remove());
  for (const math of article.querySelectorAll(".math")) math.textContent = math.textContent.match(/^\\\((\w+)\\\)$/)?.[1] ?? "…";
  const passages = [...article.querySelectorAll("p:not(td p, th p), tbody tr, dt, h2, h3, pre")];
  const merit = (node) => words.filter((word) => node.textContent.toLowerCase().includes(word)).length - node.matches("pre") / 2;
  return passages.reduce((best, node) => (merit(node) > merit(best) ? node : best));
}

function linkToPassage(passage, words) {
  const texts = passage.ownerDocument.createTreeWalker(passage, NodeFilter.SHOW_TEXT);
  let quote = "";
  while (!quote && texts.nextNode()) {
    const pieces = texts.currentNode.data.trim().split(/\s+/);
    const at = pieces.findIndex((piece) => words.some((word) => piece.toLowerCase().includes(word)));
    if (at >= 0) quote = pieces.slice(Math.max(0, at - 3), at + 4).join(" ");
  }
  // A browser that cannot find the quotation goes to the section.
  const section = passage.closest("section").id;
  return `#${section}` + (quote && `:~:text=${encodeURIComponent(quote).replaceAll("-", "%2D")}`);
}

// Sphinx's own scores, but a chapter whose title is the query comes first, then one whose title has it.
var Scorer = {
  objNameMatch: 11, objPartialMatch: 6, objPrio: {}, objPrioDefault: 0, title: 15, partialTitle: 7, term: 5, partialTerm: 2,
  score([, title, anchor, , score]) {
    const plain = (text) => text.replace(/<[^>]*>/g, "").toLowerCase().replace(/^[\d. ]+/, "").trim();
    const query = plain(new URLSearchParams(location.search).get("q") ?? "");
    if (anchor && title.includes(" > ")) return score;
    return score + (plain(title) === query ? 200 : plain(title).includes(query) ? 100 : 0);
  },
};

function searchSummary(page, keywords, anchor) {
  const words = [...keywords].map((stem) => stem.replace(/i$/, "")); // "entropy" has the stem "entropi"
  const passage = bestPassage(page, words);
  const text = passage.textContent.replace(/\s+/g, " ").trim();
  const first = Math.min(...words.map((word) => text.toLowerCase().indexOf(word)).filter((at) => at >= 0), text.length);
  const start = first < text.length && first > 100 ? text.lastIndexOf(" ", first - 100) + 1 : 0;
  const summary = Object.assign(document.createElement("p"), { className: "context" });
  summary.textContent = (start ? "… " : "") + text.slice(start, start + 240) + (start + 240 < text.length ? " …" : "");
  // A page that was found by its title opens at the top, and any other at the passage.
  queueMicrotask(() => {
    const link = summary.parentElement.querySelector("a");
    const isTitle = words.every((word) => link.textContent.toLowerCase().includes(word));
    if (!anchor && !isTitle) link.href += linkToPassage(passage, words);
  });
  return summary;
}

document.addEventListener("DOMContentLoaded", () => {
  if (typeof Search !== "undefined") Search.makeSearchSummary = searchSummary;
  fitTables();
});
addEventListener("load", () => window.MathJax?.startup?.promise.then(() => document.fonts.ready).then(fit));
addEventListener("resize", fit);
document.addEventListener("click", (event) => event.target.closest("a[href]")?.closest("dialog")?.close());
