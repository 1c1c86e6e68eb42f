// From token ids to a sentence, as `Captioner.text` does it.

import { END } from "./decoding.js";

// A word for each token, with `name` in any placeholder: a · #name → an · otter.
// A word that goes becomes "", so that the rest stay beside their attention maps.
export function wordsOf(tokens, name, rules) {
  const words = tokens.filter((token) => token > END).map((token) => rules.tokens[token]);
  const gaps = [...words.keys()].filter((i) => Object.hasOwn(rules.placeholders, words[i]));
  const person = words.findIndex((word) => rules.person.includes(word));
  if (name.kind === "role" && person >= 0) gaps.push(person); // a role needs no placeholder
  for (const i of gaps) {
    const afterOf = rules.measures.includes(words[i - 2]) ? "singular" : "plural"; // a plate of prawns
    const form = words[i - 1] === "of" ? afterOf : rules.placeholders[words[i]];
    words[i] = name[form ?? "singular"];
    for (let j = i - 1; j >= 0; j--) { // back over any adjectives, to the article
      const isArticle = words[j] === "a" || words[j] === "an";
      if (isArticle && (j === i - 1 || !name.article)) words[j] = name.article;
      if (isArticle || !words[j] || rules.not_adjectives.includes(words[j])) break;
    }
  }
  return gaps.length && name.unseen ? withoutGuesses(words, Math.max(...gaps), name.unseen, rules.links) : words;
}

// A phrase after the subject goes if it has a noun that SigLIP does not see.
function withoutGuesses(words, subject, unseen, links) {
  const starts = [...words.keys()].filter((i) => i > subject && links.includes(words[i]) && !links.includes(words[i - 1]));
  starts.forEach((start, k) => {
    if (words.slice(start, starts[k + 1]).some((word) => unseen.includes(word))) words.fill("", start, starts[k + 1]);
  });
  return words;
}

export function sentence(words) {
  return words.filter(Boolean).join(" ").replace(/ ('(?:s|m|d|re|ve|ll)|n't)(?= |$)/g, "$1");
}
