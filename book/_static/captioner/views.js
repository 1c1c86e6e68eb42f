// What the reader sees of the results. A view has a `node` to place, a `headline` within it that the
// reader should see first, and a `draw` that asks the worker for whatever is out of date.

const [MOST_BEAMS, MOST_SHOWN, SAMPLES] = [10, 5, 3];
const MOST_GUIDANCE = 2;

// Text only ever enters the page as text nodes.
export function el(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children.flat());
  return node;
}
export const box = (name, ...children) => el("div", { className: `cc-${name}` }, ...children);
export const button = (kind, onclick, ...children) => el("button", { type: "button", className: `cc-${kind}`, onclick }, ...children);

// `plan` has the model's settings. Its `guidance` is null if the model has no open vocabulary.
export function captionsView(stage, plan, update) {
  const beams = slider("Beam size", { min: 1, max: MOST_BEAMS, value: plan.beam_size }, update);
  const temperature = slider("Temperature", { min: 0.1, max: 2, step: 0.1, value: 0.6 }, update);
  const guidanceRange = { min: 0, max: Math.max(MOST_GUIDANCE, plan.guidance), step: 0.05, value: plan.guidance };
  const guidance = slider("Trust in the backbone", guidanceRange, update);
  const [noScene, sentence, tiles] = [box("no-scene"), box("caption"), box("tiles")];
  const [best, samples] = [box("list"), box("list")];
  const again = button("link", () => { drawn.temperature = null; update(); }, "Draw again");
  let drawn = {}; // the photograph and the settings of what is on show

  function showCaption({ text, words, maps }, preview) {
    let chosen = null; // the place of the word that was pressed, whose map returns when the pointer leaves another

    function light(place) {
      const shades = place === null ? [] : [shade(maps[place])];
      stage.replaceChildren(...stage.querySelectorAll("img"), ...shades);
    }

    function choose(place) {
      chosen = place;
      wordTiles.forEach((tile, i) => { tile.ariaPressed = i === chosen; });
      light(chosen);
    }

    const wordTiles = words.map((word, i) => {
      const small = box("lit", el("img", { src: preview, alt: "" }), shade(maps[i]));
      const tile = button("tile", () => choose(i === chosen ? null : i), small, word);
      tile.onmouseenter = tile.onfocus = () => light(i);
      tile.onmouseleave = tile.onblur = () => light(chosen);
      return tile;
    });
    sentence.textContent = text;
    tiles.replaceChildren(...wordTiles);
    choose(null);
  }

  function showBest(captions, preview) {
    const rows = captions.map((caption) => button("row", ({ currentTarget }) => {
      for (const row of rows) row.ariaPressed = row === currentTarget;
      showCaption(caption, preview);
    }, scored(caption)));
    rows.forEach((row, k) => row.style.setProperty("--share", captions[k].probability / captions[0].probability));
    best.replaceChildren(...rows);
    rows[0].click();
  }

  async function draw(ask, preview) {
    if (drawn.preview !== preview || drawn.guidance !== guidance.value) {
      drawn = { preview, guidance: guidance.value };
      noScene.textContent = await ask("noScene");
    }
    if (drawn.beams !== beams.value) {
      drawn.beams = beams.value;
      const captions = await ask("captions", drawn.guidance, drawn.beams);
      showBest(captions.slice(0, MOST_SHOWN), preview);
    }
    if (drawn.temperature !== temperature.value) {
      drawn.temperature = temperature.value;
      const captions = await ask("samples", drawn.guidance, SAMPLES, drawn.temperature);
      samples.replaceChildren(...captions.map(({ text }) => box("row", text)));
    }
  }

  const headline = box("headline", noScene, sentence, box("note", plan.caution));
  headline.role = "status";
  const explanation = "Raise it to favour the nouns that the backbone, SigLIP, recognises in the picture.";
  const trust = box("trust", guidance.node, box("note", explanation));
  trust.hidden = plan.guidance === null;
  const node = box("results",
    box("answer", headline, tiles, box("note", "Where the model looked for each word. Choose one to see it large.")),
    trust,
    box("search", beams.node, box("note", "The best captions found, and their probabilities."), best),
    box("draws", temperature.node, box("note", "Captions drawn at random. ", again), samples));
  return { node, headline, draw };
}

// The chapter on beam search has an explorer of its own, which listens for this event.
export function beamsView(plan) {
  const noScene = box("no-scene");

  async function draw(ask, image) {
    noScene.textContent = await ask("noScene");
    const searches = {};
    for (const size of [1, 2, 3, 4]) searches[size] = await ask("tree", plan.guidance, size);
    const greedy = { words: searches[1].map(([beam]) => beam.word), score: searches[1].at(-1)[0].score };
    document.dispatchEvent(new CustomEvent("capnb-beams", { detail: { image, searches, greedy, first: 3 } }));
  }

  const pointer = "The explorer below now shows the default model’s search on your photograph.";
  const headline = box("headline", noScene, pointer, box("note", plan.caution));
  return { node: box("results", headline), headline, draw, invitation: "The explorer below also takes a photograph of your own." };
}

// One pixel for each region, dark where attention is weak. The browser stretches it smoothly.
function shade(weights) {
  const [side, peak] = [Math.sqrt(weights.length), Math.max(...weights)];
  const [canvas, pixels] = [el("canvas", { width: side, height: side }), new ImageData(side, side)];
  weights.forEach((weight, region) => { pixels.data[4 * region + 3] = 165 * (1 - weight / peak) ** 2; });
  canvas.getContext("2d").putImageData(pixels, 0, 0);
  return canvas;
}

function scored({ text, probability }) {
  const percent = (100 * probability).toLocaleString("en", { maximumSignificantDigits: 2 });
  return [el("span", {}, text), el("small", {}, `${percent}%`)];
}

// The value is kept apart from the input, which would round a model's own setting to the nearest step.
function slider(label, range, update) {
  const input = el("input", { type: "range", ariaLabel: label, ...range });
  const shown = el("span", {}, String(range.value));
  const control = { node: el("label", {}, el("b", {}, label), input, shown), value: range.value };
  input.oninput = () => {
    control.value = Number(input.value);
    shown.textContent = input.value;
    update();
  };
  return control;
}
