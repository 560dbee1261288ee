// Ranks the entries that docs/_ext/search.py collects, by BM25 over words and pairs of words.
// No word is required, so an error finds its page whatever numbers or devices it names.
// Stemmer and stopwords are Sphinx's. Text enters the page as text, never as markup.
"use strict";

const WEIGHT = { title: 4, prose: 1, code: 0.3, message: 1 };
const [SATURATION, LENGTH_PENALTY] = [1.2, 0.5]; // BM25's k1 and b
const SNIPPET = 260; // characters
const WORD = /([\p{L}\p{N}_]*\p{L}[\p{L}\p{N}_]*)/u; // a bare number is no word

const stemmer = new Stemmer();
const stems = new Map();
const words = (text) => text.toLowerCase().split(WORD).filter((_, i) => i % 2);
const sum = (numbers) => numbers.reduce((a, b) => a + b, 0);

/** "Quantised" and "quantized" have one stem. */
function stem(word) {
  if (!stems.has(word)) stems.set(word, stemmer.stemWord(word.replace(/is(?=(e[drs]?|ing|ation)$)/, "iz")));
  return stems.get(word);
}

const LOOSE = new Set([...stopwords].map(stem));

/** Each two neighbours, unless both are as common as "of the". */
function pairs(text) {
  const all = words(text);
  return all.slice(1).flatMap((word, i) =>
    stopwords.has(word) && stopwords.has(all[i]) ? [] : `${stem(all[i])} ${stem(word)}`);
}

const singles = (text) => words(text).filter((word) => !stopwords.has(word)).map(stem);

/** What a text can be found by. `top_k` is also found by "top k". */
function terms(text) {
  const names = words(text).filter((word) => word.includes("_")).map((name) => name.replaceAll("_", " "));
  return [text, ...names].flatMap((each) => [...singles(each), ...pairs(each)]);
}

function indexed(page, entry) {
  const counts = new Map();
  // One of the package's messages is found only by quoting it.
  const [fields, termsOf] = entry.message ? [["message"], pairs] : [["title", "prose", "code"], terms];
  for (const field of fields) {
    for (const term of [entry[field]].flat().flatMap(termsOf)) {
      counts.set(term, (counts.get(term) ?? 0) + WEIGHT[field]);
    }
  }
  return { ...entry, page, counts, length: sum([...counts.values()]) };
}

const entries = Object.entries(PAGES).flatMap(([page, all]) => all.map((entry) => indexed(page, entry)));
const sections = entries.filter((entry) => !entry.message);
const usualLength = sum(sections.map((entry) => entry.length)) / sections.length;

/** The entries that match, best first, and how much each term of the query tells. */
function rank(query) {
  const error = query.replace(/^.*Traceback.*(?=\b\w+(Error|Exception): )/s, ""); // less its frames
  const rarity = new Map([...singles(error), ...pairs(error)].map((term) => {
    const holders = sections.filter((entry) => entry.counts.has(term)).length;
    const isLoose = term.includes(" ") && term.split(" ").some((word) => LOOSE.has(word)); // "go to"
    return [term, (isLoose ? 0.5 : 1) * Math.log(1 + sections.length / (holders + 1))];
  }));

  for (const entry of entries) {
    const held = [...rarity.keys()].filter((term) => entry.counts.has(term));
    const damping = SATURATION * (1 + LENGTH_PENALTY * (entry.length / usualLength - 1));
    const worth = (term) => (rarity.get(term) * entry.counts.get(term)) / (entry.counts.get(term) + damping);
    entry.score = entry.message && held.length < 3 ? 0 : sum(held.map(worth));
    if (entry.page === "moe/troubleshooting") entry.score *= 1.4; // who searches is often stuck
    if (/^(exercises|further-reading)$/.test(entry.anchor)) entry.score *= 0.6;
    if (entry.title === query || entry.title.endsWith(`.${query}`)) entry.score *= 2;
  }
  return [entries.filter((entry) => entry.score > 0).sort((a, b) => b.score - a.score), rarity];
}

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

/** The entry's best passage, from its best sentence on, with the query's words marked. */
function snippet(entry, rarity) {
  const worth = (text) => sum([...new Set(terms(text))].map((term) => rarity.get(term) ?? 0));
  const best = (texts) => texts.reduce((a, b) => (worth(b) > worth(a) ? b : a), texts[0] ?? "");
  const { prose = [entry.message], code = [] } = entry;
  const inProse = entry.message || worth(entry.title) || prose.some(worth);
  let text = best(inProse && prose.length ? prose : code);
  if (text.length > SNIPPET) text = text.slice(text.indexOf(best(text.split(/(?<=[.?]) /))));
  if (text.length > SNIPPET) text = `${text.slice(0, text.lastIndexOf(" ", SNIPPET))} …`;
  const marked = (piece) => (rarity.has(singles(piece)[0]) ? element("mark", {}, piece) : piece);
  return element("p", {}, ...text.split(WORD).map(marked));
}

function show(query) {
  const [found, rarity] = rank(query);
  const pages = [...new Set(found.map((entry) => entry.page))].slice(0, 10);
  const hit = (entry) => element("div", {},
    element("a", { href: `${entry.page}.html${entry.anchor && "#"}${entry.anchor}` }, entry.title),
    snippet(entry, rarity));
  document.getElementById("search-hits").replaceChildren(...pages.map((page) => {
    const own = found.filter((entry) => entry.page === page);
    const close = own.filter((entry) => entry.score > 0.7 * own[0].score).slice(0, 3);
    return element("li", {}, element("b", {}, PAGES[page][0].title), ...close.map(hit));
  }));
  const short = query.length > 80 ? `${query.slice(0, 80)}…` : query;
  document.getElementById("search-status").textContent =
    pages.length ? `The best pages for “${short}”` : `No page has any word of “${short}”.`;
}

const field = document.querySelector(".bd-search-container input");
field.value = new URLSearchParams(location.search).get("q")?.trim() ?? "";
if (field.value) show(field.value);
else field.focus();
