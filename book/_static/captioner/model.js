// The captioner: the exported graphs, and ONNX Runtime to run them.

import { beamSearch, sample } from "./decoding.js";
import { sentence, wordsOf } from "./words.js";

// `files` has the bytes of each file that scripts/export_browser.py wrote.
export async function loadModel(files, engine) {
  const ort = await import(URL.createObjectURL(new Blob([files.script], { type: "text/javascript" })));
  ort.env.wasm.wasmBinary = files.binary;
  ort.env.wasm.numThreads = 1; // more would need HTTP headers that GitHub Pages cannot send
  ort.env.logLevel = "error";
  const open = (bytes, on = "wasm") => ort.InferenceSession.create(bytes, {
    executionProviders: [on],
    logSeverityLevel: 3,
    extra: { session: { disable_quant_qdq: "1" } }, // unpack the 8-bit weights once, not for each photograph
  });
  const graphs = {
    backbone: await open(files.backbone, engine),
    // These two are so small that the trip to a GPU would cost more than it saved.
    encoder: await open(files.encoder),
    decoder: await open(files.decoder),
  };
  return new Model(ort.Tensor, graphs, JSON.parse(new TextDecoder().decode(files.rules)));
}

class Model {
  constructor(Tensor, graphs, rules) {
    Object.assign(this, { Tensor, graphs, rules });
  }

  // The slow part, done once for a photograph. Every method below takes what this gives as `seen`.
  async look({ data, width, height }) {
    const pixels = new this.Tensor(Float32Array.from(data), [height, width, 4]);
    const { features } = await this.graphs.backbone.run({ pixels });
    if (!features.data.every(Number.isFinite)) throw new Error("The backbone gave no numbers.");
    return this.graphs.encoder.run({ features });
  }

  // A message, if SigLIP gives names such as "page of text" a real chance. Only an open vocabulary has a shortlist.
  noScene({ shortlist, evidence }) {
    if (!shortlist) return "";
    const { tokens, chance, floor, message } = this.rules.no_scene;
    let total = 0;
    shortlist.data.forEach((token, i) => {
      if (tokens.includes(Number(token))) total += Math.exp(evidence.data[i] + floor); // evidence counts up from the floor
    });
    return total > chance ? message : "";
  }

  async captions(seen, guidance, beamSize) {
    const { steps, no_repeat_ngram, length_penalty } = this.rules;
    const history = await beamSearch(this.stepper(seen, guidance), beamSize, steps, no_repeat_ngram);
    const merit = (beam) => beam.score / beam.maps.length ** length_penalty;
    const captions = history.at(-1).sort((a, b) => merit(b) - merit(a)).map((beam) => this.spelled(beam));
    // Two rows of tokens can spell one text, since a name such as "fire hydrant" is also two words.
    return captions.filter((caption, k) => k === captions.findIndex(({ text }) => text === caption.text));
  }

  async samples(seen, guidance, count, temperature) {
    const drawn = await sample(this.stepper(seen, guidance), count, this.rules.steps, temperature);
    return drawn.map((caption) => this.spelled(caption));
  }

  // Every step of a plain search, in the form that the chapter's beam explorer draws.
  async tree(seen, guidance, beamSize) {
    const history = await beamSearch(this.stepper(seen, guidance), beamSize, this.rules.steps);
    return history.map((beams, t) => beams.map((beam) => {
      const word = this.spelled(beam).words[t];
      const end = beam.maps.length > t ? "<end>" : ""; // or it ended at an earlier step
      return { score: beam.score, parent: beam.parent, word: word ?? end, ended: word === undefined };
    }));
  }

  spelled({ tokens, score, maps }) {
    const words = wordsOf(tokens, this.rules);
    return { text: sentence(words), words, maps, probability: Math.exp(score) };
  }

  // The `step` that decoding.js asks for. A graph keeps nothing, so each caption carries its cache:
  // its words' keys and values and, in an open vocabulary, how far it has said each shortlisted name.
  stepper(seen, guidance) {
    const { image, shortlist } = seen;
    return async (captions) => {
      const count = captions.length;
      const wordsSoFar = captions[0].tokens.length - 1;
      const inputs = {
        ...seen,
        tokens: new this.Tensor(Int32Array.from(captions, ({ tokens }) => tokens.at(-1))),
        cache: this.stacked(captions, "words", [count, wordsSoFar, image.dims[0], image.dims.at(-1)]),
      };
      if (shortlist) {
        inputs.said = this.stacked(captions, "said", [count, shortlist.size]);
        inputs.guidance = new this.Tensor(Float32Array.of(guidance));
      }
      const { log_probs, attention, next_cache, next_said } = await this.graphs.decoder.run(inputs);
      const row = ({ data, size }, k) => data.subarray((k * size) / count, ((k + 1) * size) / count);
      return captions.map((_, k) => ({
        logProbs: row(log_probs, k),
        attention: row(attention, k),
        cache: { words: row(next_cache, k), said: next_said && row(next_said, k) },
      }));
    };
  }

  // One part of every caption's cache, as a tensor. Before the first step there is no cache, and it is zeros.
  stacked(captions, part, shape) {
    const data = new Float32Array(shape.reduce((a, b) => a * b));
    captions.forEach(({ cache }, k) => {
      if (cache) data.set(cache[part], k * cache[part].length);
    });
    return new this.Tensor(data, shape);
  }
}
