mount("teacher", ({ rows, images }) => {
  const moment = slider("Training time", rows.length, draw);
  const [chart, said] = [el("div"), status()];
  const texts = images.map(() => el("div"));
  const networks = ["online", "target"];
  const top = Math.max(1, ...rows.flatMap((r) => [r.online, r.target]));
  const x = (r) => 36 + (294 * r.step) / rows.at(-1).step;
  const y = (score) => 130 - (110 * score) / top;

  function draw() {
    const now = rows[moment.value];
    chart.replaceChildren(el("svg",
      { viewBox: "0 0 340 152", role: "img", "aria-label": "Validation CIDEr of both networks over training" },
      el("polyline", { points: "36,16 36,130 330,130", class: "cx-axis" }),
      [0, top].map((score) => el("text", { x: 17, y: y(score) + 4 }, score.toFixed(0))),
      el("text", { x: 183, y: 147 }, `updates, 0 to ${rows.at(-1).step}`),
      el("text", { x: 183, y: 11 }, "validation CIDEr: online (solid), target (dashed)"),
      networks.map((name) => el("polyline", { class: `cx-${name}`, points: rows.map((r) => `${x(r)},${y(r[name])}`).join(" ") })),
      el("line", { x1: x(now), x2: x(now), y1: 16, y2: 130, class: "cx-axis" })));
    said.textContent = `After ${now.step} updates: online ${now.online.toFixed(1)}, target ${now.target.toFixed(1)}.`;
    texts.forEach((text, i) => text.replaceChildren(...networks.map((name) =>
      el("div", {}, el("b", {}, `${name}: `), now[`${name}_captions`][i] || "(nothing)"))));
  }

  draw();
  const cards = images.map((image, i) => el("div", { class: "cx-card" }, picture(image), texts[i]));
  return [row(moment.node), row(panel(chart, said), panel(cards))];
});
