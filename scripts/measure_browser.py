"""Caption photographs in the page and with the package, for data/results/browser.json and the book.

It can be stopped, and run again with more photographs. It starts afresh when the export changes.
"""

import argparse
import itertools
import json
import math
import re
import shutil
import statistics
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil
from export_browser import RUNTIME, export
from playwright.sync_api import Browser, Page, sync_playwright
from serve import server

import capnb
from capnb.captioner import DEFAULT_MODEL
from capnb.files import json_digest, write_json
from capnb.runtime import _processor_name

ROOT = Path(__file__).resolve().parents[1]
SCRIPTS = ROOT / "book" / "_static" / "captioner"
RECORD = ROOT / "data" / "results" / "browser.json"
MANUAL = ROOT / "book" / "reference" / "in-the-browser.md"
MEASURED = """
| | The page | The package | Same caption |
|---|---|---|---|
| CIDEr on the first {test[photographs]} `coco-6k` test photographs | {test[CIDEr][page]:.1f} \
| {test[CIDEr][package]:.1f} | {test[same_caption]} |
| Subjects named in {unfamiliar[photographs]} unfamiliar photographs | {unfamiliar[named][page]} \
| {unfamiliar[named][package]} | {unfamiliar[same_caption]} |

| | Processor time (s) | On the clock (s) |
|---|---|---|
| Unpacking and starting the model | {load_seconds[cpu]:.1f} | {load_seconds[wall]:.1f} |
| A photograph (median) | {photograph_seconds[cpu][median]:.1f} \
| {photograph_seconds[wall][median]:.1f} |
| Changing to 5 beams | {beam_seconds[5][cpu]:.2f} | {beam_seconds[5][wall]:.2f} |
| Changing to 10 beams | {beam_seconds[10][cpu]:.2f} | {beam_seconds[10][wall]:.2f} |
| Changing the trust in the backbone | {guidance_seconds[cpu]:.2f} | {guidance_seconds[wall]:.2f} |

The first download is {download_mb[wasm]} MB, or {download_mb[webgpu]} MB with WebGPU.
`scripts/measure_browser.py` recorded these in `data/results/browser.json`, with {browser} on
WebAssembly, on an {processor} with a load average of {load_average:.0f} on {cores} cores.
CIDEr depends on the set that is
scored, so compare these two only with each other. The photographs had been reduced to at most
288 pixels a side, and the words that count as naming a subject are model-labelled.
"""
PAGE = '<meta charset="utf-8"><script src="page.js"></script><div class="capnb-captioner"></div>'
# Resolves when the captioner next comes to rest. Polling would add to the time that is measured.
WATCH = """() => {
    const root = document.querySelector(".capnb-captioner");
    window.settled = new Promise((resolve) => new MutationObserver(() => {
        if (["ready", "done", "error"].includes(root.dataset.state)) resolve(root.dataset.state);
    }).observe(root, { attributeFilter: ["data-state"] }));
}"""
Record = dict[str, Any]


def cpu_seconds() -> float:
    """Of all the browser's processes. On a busy machine this says more than the clock."""
    children = psutil.Process().children(recursive=True)
    return sum(sum(child.cpu_times()[:2]) for child in children if "chrom" in child.name())


def timed(page: Page, action: Callable[..., object], *arguments: object) -> Record:
    page.evaluate(WATCH)
    wall, cpu = time.perf_counter(), cpu_seconds()
    action(*arguments)
    if page.evaluate("settled") == "error":
        raise SystemExit(page.locator(".cc-status").inner_text())
    return {"wall": round(time.perf_counter() - wall, 2), "cpu": round(cpu_seconds() - cpu, 2)}


def open_captioner(browser: Browser, port: int, record: Record) -> Page:
    page = browser.new_page(reduced_motion="reduce")
    page.set_default_timeout(600_000)
    page.route(re.compile(r"^https?://(?!127\.0\.0\.1:)"), lambda route: route.abort())
    page.goto(f"http://127.0.0.1:{port}/")
    page.locator('[data-state="ready"]').wait_for()
    record["load_seconds"] = timed(page, page.get_by_text("Download the model").click)
    record["engine"] = page.locator(".capnb-captioner").get_attribute("data-engine")
    record["browser"] = f"Chromium {browser.version}"
    return page


def timed_guidance(page: Page) -> Record:
    """The time to redraw the best captions and the samples. The slider is then put back."""
    slider = page.get_by_label("Trust in the backbone")
    start = slider.input_value()
    seconds = timed(page, slider.fill, "1" if start == "2" else "2")
    timed(page, slider.fill, start)
    return seconds


def summary(rows: Record, references: dict[str, list[str]], subjects: Record) -> Record:
    test, unfamiliar = ([i for i in ids if i in rows] for ids in (references, subjects))

    def cider(side: str) -> float:
        captions, theirs = {i: rows[i][side] for i in test}, {i: references[i] for i in test}
        return round(capnb.score(captions, theirs)["CIDEr"], 2)

    def named(side: str) -> int:
        patterns = {i: rf"(?i)\b({'|'.join(subjects[i])})(e?s)?\b" for i in unfamiliar}
        return sum(bool(re.search(pattern, rows[i][side])) for i, pattern in patterns.items())

    def both(ids: list[str], name: str, measure: Callable[[str], object]) -> Record:
        same = sum(rows[i]["page"] == rows[i]["package"] for i in ids)
        sides = {side: measure(side) for side in ("page", "package")}
        return {"photographs": len(ids), "same_caption": same, name: sides}

    return {
        "test": both(test, "CIDEr", cider),
        "unfamiliar": both(unfamiliar, "named", named),
        "photograph_seconds": {
            clock: {"median": round(statistics.median(times), 2), "most": max(times)}
            for clock in ("wall", "cpu")
            for times in [[row[clock] for row in rows.values()]]
        },
    }


def start_record(site: Path, earlier: Path) -> Record:
    manifest = json.loads((site / "files" / "manifest.json").read_text())
    working = ("model.js", "picture.js", "decoding.js", "words.js")  # these decide the captions
    digest = json_digest([manifest, [(site / name).read_text("utf-8") for name in working]])
    if earlier.is_file() and (record := json.loads(earlier.read_text()))["export"] == digest:
        return record
    sizes = {name: file["bytes"] for name, file in manifest["model"].items()}
    first = {
        engine: math.ceil((sum(sizes.values()) + sum(f["bytes"] for f in files.values())) / 1e6)
        for engine, files in manifest["runtimes"].items()
    }
    return {"export": digest, "runtime": RUNTIME, "bytes": sizes, "download_mb": first}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("coco", type=Path, help="coco-6k's folder")
    parser.add_argument("unfamiliar", type=Path, help="photographs, with their subjects.json")
    parser.add_argument("--test", type=int, default=40, help="how many, from the split's first")
    parser.add_argument("--subjects", type=int, default=40, help="how many of the unfamiliar ones")
    parser.add_argument("--minutes", type=float, default=math.inf, help="stop early, after these")
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--out", type=Path, default=RECORD)
    options = parser.parse_args()
    dataset = capnb.load_dataset(options.coco)
    subjects = json.loads((options.unfamiliar / "subjects.json").read_text("utf-8"))
    test = [(example.id, example.image) for example in dataset.split("test")[: options.test]]
    unfamiliar = [(name, options.unfamiliar / name) for name in subjects][: options.subjects]
    photographs = [one for pair in itertools.zip_longest(test, unfamiliar) for one in pair if one]
    deadline = time.monotonic() + 60 * options.minutes
    captioner = capnb.load_captioner(options.model, "cpu")

    with tempfile.TemporaryDirectory() as folder, sync_playwright() as playwright:
        site = shutil.copytree(SCRIPTS, Path(folder, "site"))
        (site / "index.html").write_text(PAGE)
        export(site / "files", options.model)
        record = start_record(site, options.out)
        counts = f"--test {options.test} --subjects {options.subjects}"
        record["command"] = f"scripts/measure_browser.py COCO6K UNFAMILIAR {counts}"
        record |= {"model": Path(options.model).name, "package_precision": captioner.precision}
        record |= {"processor": _processor_name(), "cores": psutil.cpu_count()}
        rows = record.setdefault("photographs", {})
        threading.Thread(target=(files := server(site, 0)).serve_forever, daemon=True).start()
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = open_captioner(browser, files.server_port, record)
        upload = page.locator("input[type=file]").first.set_input_files
        for name, path in photographs:
            if name not in rows and (len(rows) < 4 or time.monotonic() < deadline):
                row = timed(page, upload, path)
                row["page"] = page.locator(".cc-caption").inner_text()
                rows[name] = row | {"package": captioner.caption([path])[0]}
                write_json(options.out, record)
        timed(page, upload, photographs[0][1])
        record["guidance_seconds"] = timed_guidance(page)
        beams = page.get_by_label("Beam size").fill
        record["beam_seconds"] = {size: timed(page, beams, str(size)) for size in (1, 5, 10)}
    record["load_average"] = round(psutil.getloadavg()[1], 1)
    record |= summary(rows, dataset.references("test"), subjects)
    record["photographs"] = record.pop("photographs")  # the long part goes last
    write_json(options.out, record)
    print(measured := MEASURED.format(**record))
    if options.out == RECORD:
        block = r"(?s)(?<=<!-- measured -->\n).*(?=<!-- end of measured -->)"
        MANUAL.write_text(re.sub(block, measured + "\n", MANUAL.read_text("utf-8")), "utf-8")


if __name__ == "__main__":
    main()
