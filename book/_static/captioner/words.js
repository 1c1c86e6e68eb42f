// From token ids to a sentence, as `Vocabulary.decode` does it.

import { END } from "./decoding.js";

// A word for each token. The model writes the article before it has chosen the noun, so it always
// writes "a", and this is the one edit that is made: a · otter → an · otter.
export function wordsOf(tokens, rules) {
  const words = tokens.filter((token) => token > END).map((token) => rules.tokens[token]);
  return words.map((word, i) => (word === "a" && rules.after_an.includes(words[i + 1]) ? "an" : word));
}

export function sentence(words) {
  return words.join(" ").replace(/ ('(?:s|m|d|re|ve|ll)|n't)(?= |$)/g, "$1");
}
