// Takes a photograph from the reader, and leads it through the worker to a view.

import { beamsView, box, button, captionsView, el } from "./views.js";

const LAST = "capnb-photograph"; // in sessionStorage, which the browser empties when the tab closes
const megabytes = (bytes) => `${Math.ceil(bytes / 1e6)} MB`;

// `ask(job, ...values)` gives the result of one of the jobs in worker.js.
export function startWorker(onBytes) {
  const worker = new Worker(new URL("worker.js", import.meta.url), { type: "module" });
  const failed = new Promise((_, reject) => {
    worker.onerror = () => reject(new Error("The captioner did not start. Reload the page, or try a newer browser."));
  });
  worker.onmessage = ({ data }) => onBytes(data);
  const answer = (message) => new Promise((resolve, reject) => {
    const { port1, port2 } = new MessageChannel();
    port1.onmessage = ({ data }) => ("error" in data ? reject(new Error(data.error)) : resolve(data.result));
    worker.postMessage(message, [port2]);
  });
  return { ask: (...message) => Promise.race([failed, answer(message)]), stop: () => worker.terminate() };
}

export async function mount(root) {
  const [stage, status] = [box("stage"), el("div", { className: "cc-status", role: "status" })];
  const [fetcher, progress] = [button("main", download), el("progress", { hidden: true, ariaLabel: "Download" })];
  const say = (state, text = "") => { root.dataset.state = state; status.textContent = text; };
  let worker, plan;
  let files = "absent"; // then "coming", then "here"
  let chosen, shown; // the reader's latest photograph, and the one that the worker has opened
  let choices = 0; // how many times the reader has picked a photograph
  let running = false, stale = false;

  async function begin(mayUseGpu) {
    worker?.stop();
    worker = startWorker((bytes) => {
      progress.value += bytes;
      fetcher.textContent = `Downloading: ${megabytes(progress.value)} of ${megabytes(progress.max)}`;
    });
    [files, shown] = ["absent", undefined];
    offer(await worker.ask("plan", mayUseGpu));
  }

  function offer(latest) {
    plan = latest;
    root.dataset.engine = plan.engine;
    Object.assign(fetcher, { disabled: false, hidden: !plan.bytes, textContent: `Download the model (${megabytes(plan.bytes)})` });
  }

  async function download() {
    [files, fetcher.disabled] = ["coming", true];
    Object.assign(progress, { hidden: !plan.bytes, max: plan.bytes || 1, value: 0 });
    say("busy", "Fetching the model…");
    try {
      await worker.ask("download");
      [files, fetcher.hidden] = ["here", true];
      update();
    } catch (error) {
      offer(await worker.ask("plan", plan.engine === "webgpu").catch(() => plan)); // what is still to fetch
      files = "absent";
      say("error", error.message);
    }
    progress.hidden = true;
  }

  // A slider moves faster than the model answers, so only the latest wish is worked on.
  async function update() {
    stale = true;
    if (running) return;
    running = true;
    while (stale) {
      stale = false;
      await catchUp().catch((error) => say("error", error.message));
    }
    running = false;
  }

  async function catchUp() {
    if (chosen && chosen !== shown) await open(chosen);
    if (files === "absent" && !plan.bytes) download(); // the browser has kept them
    else if (files === "absent") say("waiting", "Download the model to caption it.");
    else if (files === "coming") say("busy", "Fetching the model…");
    else await runModel().catch(recover);
  }

  async function open(photograph) {
    say("busy", "Opening the photograph…");
    [shown, view.node.hidden] = [undefined, true];
    stage.replaceChildren();
    const opened = await worker.ask("open", photograph.file).catch((error) => {
      if (chosen === photograph) chosen = undefined;
      throw error;
    });
    if (photograph.isOwn) {
      remember(opened);
      lastLink.hidden = !remembered();
    }
    shown = Object.assign(photograph, { preview: photograph.preview ?? opened.preview, seen: false });
    stage.replaceChildren(el("img", { src: shown.preview, alt: "Your photograph" }));
  }

  async function runModel() {
    const isNew = !shown?.seen;
    if (isNew) {
      say("busy", "Starting the model…");
      await worker.ask("start");
      if (!shown) return say("ready", "The model is ready for a photograph.");
      say("busy", "Looking at the photograph…");
      await worker.ask("look");
      shown.seen = true;
    }
    say("redrawing");
    await view.draw(worker.ask, shown.preview);
    view.node.hidden = false;
    say("done");
    // On a phone the caption comes below the screen's edge. A reader who has gone on reading is left there.
    if (isNew && isOnScreen(root)) view.headline.scrollIntoView({ block: "nearest" });
  }

  // A GPU can fail where the processor would not. Either way, the runtime cannot be trusted again.
  async function recover(error) {
    const wasGpu = plan.engine === "webgpu";
    await begin(false);
    if (wasGpu) download();
    else say("error", `The model could not run here, perhaps for want of memory. The browser said: ${error.message}`);
  }

  function chooseOwn(file) {
    if (!file) return say("error", "That is not a file. Save the picture first, or copy it and paste it here.");
    choices += 1;
    chosen = { file, isOwn: true };
    update();
  }

  // An example may be slow to arrive, and must not then replace a photograph that was picked after it.
  async function chooseAt(address, preview) {
    const choice = ++choices;
    const file = await fetch(address).then((response) => (response.ok ? response.blob() : null)).catch(() => null);
    if (choice !== choices) return;
    if (!file) return say("error", "The example could not be fetched. Check your connection.");
    chosen = { file, preview };
    update();
  }

  // It is read at the press, because the reader may have given a newer one since the page was opened.
  function chooseLast() {
    const last = remembered();
    if (last) chooseAt(last.pixels, last.preview);
    else say("error", "The browser no longer has that photograph. Choose it again.");
  }

  await begin(true);
  const view = root.dataset.view === "beams" ? beamsView(plan) : captionsView(stage, plan, update);
  view.node.hidden = true;
  const lastLink = button("link", chooseLast, "your last photograph");
  lastLink.hidden = !remembered();
  const examples = plan.examples.map((name) => button("link", () => chooseAt(new URL(`files/${name}.jpg`, import.meta.url)), name));
  const top = box("top", view.invitation ?? [], pickers(root, chooseOwn, [lastLink, ...examples]), fetcher);
  const promise = box("note", "The model runs in your browser, which keeps it for next time. Your photograph never leaves this device.");
  root.replaceChildren(top, progress, promise, status, box("body", stage, view.node));
  root.addEventListener("keydown", (event) => event.key.startsWith("Arrow") && event.stopPropagation()); // the theme would turn the page
  say("ready");
}

function isOnScreen(node) {
  const { top, bottom } = node.getBoundingClientRect();
  return top < innerHeight && bottom > 0;
}

// Every way to give a photograph: a file, the camera, a drop, a paste, and the `links` to ready ones.
function pickers(root, choose, links) {
  function picker(kind, text, options) {
    const input = el("input", { type: "file", accept: "image/*", hidden: true, ...options });
    input.onchange = () => { choose(input.files[0]); input.value = ""; };
    return [input, button(kind, () => input.click(), text)];
  }

  document.addEventListener("paste", ({ clipboardData: { files } }) => files.length && choose(files[0]));
  // The whole page takes a drop, or a near miss would replace it with the photograph.
  for (const type of ["dragover", "dragleave", "drop"]) {
    document.addEventListener(type, (event) => {
      if (!event.dataTransfer.types.includes("Files") && !root.contains(event.target)) return;
      event.preventDefault();
      root.classList.toggle("cc-over", type === "dragover");
      if (type === "drop") choose(event.dataTransfer.files[0]);
    });
  }
  return box("pickers", picker("main", "Choose a photograph"), picker("camera", "Take one", { capture: "environment" }),
    box("others", el("span", { className: "cc-mouse" }, "or drop one, paste one, "), "or try:", links));
}

// Storage may be full or forbidden. The next page then asks for the photograph again.
function remember(photograph) {
  try {
    sessionStorage.removeItem(LAST); // If the new one does not fit, the older one must not pass for it.
    sessionStorage.setItem(LAST, JSON.stringify(photograph));
  } catch {}
}

function remembered() {
  try { return JSON.parse(sessionStorage.getItem(LAST)); } catch { return null; }
}
