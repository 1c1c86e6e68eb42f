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
  const graphs = { backbone: await open(files.backbone, engine) };
  // The other graphs are so small that the trip to a GPU would cost more than it saved.
  for (const name of ["namer", "encoder", "decoder"]) graphs[name] = files[name] && (await open(files[name]));
  return new Model(ort.Tensor, graphs, JSON.parse(new TextDecoder().decode(files.rules)));
}

class Model {
  constructor(Tensor, graphs, rules) {
    Object.assign(this, { Tensor, graphs, rules });
  }

  // The slow part, done once for a photograph. Every method below takes what this gives.
  async look({ data, width, height }) {
    const pixels = new this.Tensor(Float32Array.from(data), [height, width, 4]);
    const { features } = await this.graphs.backbone.run({ pixels });
    if (!features.data.every(Number.isFinite)) throw new Error("The backbone gave no numbers.");
    const plain = { ...(await this.graphs.encoder.run({ features })), name: this.rules.thing };
    if (!this.graphs.namer) return plain;

    // Ask for a name that the captions never taught. An animal's must not take a person's place.
    const { asking, number, is_new, seen } = await this.graphs.namer.run({ features });
    if (!is_new.data[0]) return plain;
    const forms = (names) => names.flatMap(({ singular, plural }) => [singular, plural]);
    const there = forms(Array.from(seen.data, (i) => this.rules.names[i]));
    const unseen = forms(this.rules.names).filter((form) => !there.includes(form));
    const name = { ...this.rules.names[number.data[0]], unseen };
    if (name.kind === "role") return { ...plain, name }; // whatever fits "a man" fits "an astronaut"
    const named = { ...(await this.graphs.encoder.run({ features: asking })), name };
    if (name.kind !== "animal") return named;
    return (await this.hasPerson(plain)) && !(await this.hasPerson(named)) ? plain : named;
  }

  async hasPerson(seen) {
    const [{ tokens }] = await this.search(seen, this.rules.beam_size);
    return tokens.some((token) => this.rules.people.includes(this.rules.tokens[token]));
  }

  async search(seen, beamSize) {
    const { steps, no_repeat_ngram, length_penalty } = this.rules;
    const history = await beamSearch(this.stepper(seen), beamSize, steps, no_repeat_ngram);
    const merit = (beam) => beam.score / beam.maps.length ** length_penalty;
    return history.at(-1).sort((a, b) => merit(b) - merit(a));
  }

  async captions(seen, beamSize) {
    const found = [];
    for (const beam of await this.search(seen, beamSize)) {
      const caption = this.spelled(beam, seen); // if it differs only in its guesses, show those
      found.push(found.some(({ text }) => text === caption.text) ? this.whole(beam, seen) : caption);
    }
    return found;
  }

  async samples(seen, count, temperature) {
    const drawn = await sample(this.stepper(seen), count, this.rules.steps, temperature);
    return drawn.map((caption) => this.spelled(caption, seen));
  }

  // Every step of a plain search, in the form that the chapter's beam explorer draws.
  async tree(seen, beamSize) {
    const history = await beamSearch(this.stepper(seen), beamSize, this.rules.steps);
    return history.map((beams, t) => beams.map((beam) => {
      const word = this.whole(beam, seen).words[t];
      const end = beam.maps.length > t ? "<end>" : ""; // or it ended at an earlier step
      return { score: beam.score, parent: beam.parent, word: word ?? end, ended: word === undefined };
    }));
  }

  spelled({ tokens, score, maps }, { name }) {
    const words = wordsOf(tokens, name, this.rules);
    return { text: sentence(words), words, maps, probability: Math.exp(score) };
  }

  whole(beam, { name }) {
    return this.spelled(beam, { name: { ...name, unseen: [] } });
  }

  // The `step` that decoding.js asks for. A graph keeps nothing, so each caption carries its cache.
  stepper({ image }) {
    return async (captions) => {
      const [count, length] = [captions.length, captions[0].tokens.length - 1];
      const caches = new Float32Array(count * captions[0].cache.length);
      captions.forEach(({ cache }, k) => caches.set(cache, k * cache.length));
      const { log_probs, attention, next_cache } = await this.graphs.decoder.run({
        image,
        tokens: new this.Tensor(Int32Array.from(captions, ({ tokens }) => tokens.at(-1))),
        cache: new this.Tensor(caches, [count, length, image.dims[0], image.dims.at(-1)]),
      });
      const row = ({ data, size }, k) => data.subarray((k * size) / count, ((k + 1) * size) / count);
      return captions.map((_, k) => ({ logProbs: row(log_probs, k), attention: row(attention, k), cache: row(next_cache, k) }));
    };
  }
}
