// Beam search and sampling, as in `capnb/decoding`, for one photograph.
//
// `step(captions)` reads the last token of each caption. For each it gives the next token's
// `logProbs`, the `attention` over the regions, and the `cache` that its children go on from.

export const [START, END] = [1, 3]; // no id below END is ever written

const EMPTY = { tokens: [START], score: 0, maps: [], cache: null };
const hasEnded = (caption) => caption.tokens.at(-1) === END;

function extended(caption, token, { logProbs, attention, cache }) {
  const [tokens, maps] = [[...caption.tokens, token], [...caption.maps, attention]];
  return { tokens, maps, cache, score: caption.score + logProbs[token] };
}

// The beams that were kept after each step, best first. Each knows its `parent` in the step before.
export async function beamSearch(step, size, maxLength, noRepeat) {
  const history = [];
  let beams = [EMPTY];
  while (history.length < maxLength && !beams.every(hasEnded)) {
    const predictions = await step(beams.filter((beam) => !hasEnded(beam)));
    const children = beams.flatMap((beam, parent) => {
      if (hasEnded(beam)) return [{ ...beam, parent }]; // it has one child: itself, at no cost
      const next = predictions.shift();
      const tokens = likeliest(next.logProbs, size, repeating(beam.tokens, noRepeat));
      return tokens.map((token) => ({ ...extended(beam, token, next), parent }));
    });
    beams = children.sort((a, b) => b.score - a.score).slice(0, size);
    history.push(beams);
  }
  return history;
}

function likeliest(logProbs, count, banned) {
  const best = [];
  for (let token = END; token < logProbs.length; token++) {
    if (logProbs[token] <= logProbs[best[count - 1]] || banned.includes(token)) continue;
    best.push(token);
    best.sort((a, b) => logProbs[b] - logProbs[a]).splice(count);
  }
  return best;
}

// The next tokens that would make a run of n tokens occur twice.
function repeating(tokens, n) {
  if (!n) return [];
  const before = (i) => tokens.slice(i - n + 1, i).join();
  return tokens.filter((_, i) => i >= n - 1 && before(i) === before(tokens.length));
}

export async function sample(step, count, maxLength, temperature) {
  let captions = Array(count).fill(EMPTY);
  for (let t = 0; t < maxLength && !captions.every(hasEnded); t++) {
    const predictions = await step(captions.filter((caption) => !hasEnded(caption)));
    captions = captions.map((caption) => {
      if (hasEnded(caption)) return caption;
      const next = predictions.shift();
      return extended(caption, END + draw(next.logProbs.subarray(END), temperature), next);
    });
  }
  return captions;
}

// An index, with the probabilities softmax(logProbs / temperature).
function draw(logProbs, temperature) {
  const peak = logProbs.reduce((a, b) => Math.max(a, b));
  const weights = logProbs.map((logProb) => Math.exp((logProb - peak) / temperature));
  let left = Math.random() * weights.reduce((a, b) => a + b);
  return Math.max(0, weights.findIndex((weight) => (left -= weight) < 0));
}
