// Does everything slow, on a thread of its own, so that the page never freezes.
// A message names one of `jobs` and its arguments, and brings a port for the answer.

import { bytesToFetch, fetchManifest, forgetAllBut, read } from "./downloads.js";
import { loadModel } from "./model.js";
import { openPicture, resize } from "./picture.js";

let manifest, engine, files, contents, model, pixels, seen;

const asText = async (canvas, type) => new FileReaderSync().readAsDataURL(await canvas.convertToBlob({ type, quality: 0.9 }));

// Safari and Firefox offer WebGPU too, but ONNX Runtime supports it only in browsers built on Chromium.
const isChromium = () => navigator.userAgentData?.brands.some(({ brand }) => brand === "Chromium");

const jobs = {
  async plan(mayUseGpu) {
    manifest = await fetchManifest();
    const adapter = mayUseGpu && isChromium() && (await navigator.gpu?.requestAdapter());
    engine = adapter && !adapter.info?.isFallbackAdapter ? "webgpu" : "wasm"; // a fallback is the CPU, slowly
    files = { ...manifest.runtimes[engine], ...manifest.model };
    return { ...manifest, engine, bytes: await bytesToFetch(Object.values(files)) };
  },

  async download() {
    await forgetAllBut([manifest.model, ...Object.values(manifest.runtimes)].flatMap(Object.values));
    contents = {};
    for (const [name, file] of Object.entries(files)) contents[name] = await read(file, (bytes) => postMessage(bytes));
  },

  async start() {
    model ??= await loadModel(contents, engine);
    contents = null; // the runtime has its own copy
  },

  // Gives a preview, and the pixels that the model will see, from which another page can get the very same captions.
  async open(file) {
    const picture = await openPicture(file);
    pixels = resize(picture.canvas, manifest.image_size);
    const canvas = new OffscreenCanvas(pixels.width, pixels.height);
    canvas.getContext("2d").putImageData(pixels, 0, 0);
    return { preview: await asText(picture.preview, "image/jpeg"), pixels: await asText(canvas, "image/png") };
  },

  async look() {
    seen = await model.look(pixels);
  },

  noScene: () => model.noScene(seen),
  captions: (guidance, beamSize) => model.captions(seen, guidance, beamSize),
  samples: (guidance, count, temperature) => model.samples(seen, guidance, count, temperature),
  tree: (guidance, beamSize) => model.tree(seen, guidance, beamSize),
};

onmessage = async ({ data: [job, ...values], ports: [port] }) => {
  try {
    port.postMessage({ result: await jobs[job](...values) });
  } catch (error) {
    port.postMessage({ error: String(error?.message ?? error) });
  }
};
