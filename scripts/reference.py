"""Fill the generated blocks of the README and the reference pages from the code and the records.

A block is whatever stands between `<!-- generated: name -->` and `<!-- end -->`.
The README's picture of captioned photographs is drawn here too.
"""

import argparse
import json
import re
import sys
import textwrap
from collections.abc import Iterable, Mapping
from pathlib import Path

import nbformat
from figures.drawing import MARGIN, WIDTH, Drawing
from PIL import ImageOps

from capnb import Recipe, settings
from capnb.book.display import formatted, photos
from capnb.book.recorded import load_measurement, load_record, minutes, results_folder, score_rows
from capnb.captioner import DEFAULT_MODEL
from capnb.cli.arguments import build_parser
from capnb.data.named import SIZES
from capnb.files import read_stamped
from capnb.recipe import RECIPES, listed_recipes
from capnb.runs.model_files import shipped_models

ROOT = Path(__file__).resolve().parents[1]
PICTURE = "book/_static/captions.svg"
BLOCK = re.compile(r"(<!-- generated: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)
SECTIONS = {
    "backbone": settings.BackboneSettings,
    "text": settings.TextSettings,
    "data": settings.DataSettings,
    "model: CaMEL": settings.CamelSettings,
    "model: Show and Tell": settings.ShowTellSettings,
    "model: X-LAN": settings.XlanSettings,
    "model: your own": settings.CustomSettings,
    "train": settings.TrainSettings,
    "teacher": settings.TeacherSettings,
    "scst": settings.ScstSettings,
    "decode": settings.DecodeSettings,
    "naming": settings.NamingSettings,
    "search": settings.SearchSettings,
}


def table(rows: Iterable[Mapping[str, object]]) -> str:
    rows = list(rows)
    lines = [list(rows[0]), ["---"] * len(rows[0]), *(map(formatted, r.values()) for r in rows)]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def benchmark(name: str = "benchmark") -> dict:
    return read_stamped(results_folder() / f"{name}.json", "benchmark", 1)


def scores() -> str:
    """The README's table of results, with a column for each of the two main models."""
    checks, columns = default_model_checks(), {}
    for name in (DEFAULT_MODEL, "autocaption-coco6k"):
        record = load_record(name)
        metrics = ("CIDEr", "BLEU-4", "METEOR", "ROUGE-L")
        columns[name] = {metric: record["scores"][metric] for metric in metrics} | {
            "CIDEr before reinforcement learning": load_record(f"{name}-xe")["scores"]["CIDEr"],
            "Parameters, in millions, without the backbone": record["parameters"] / 1e6,
            "Minutes of training on a CPU, without feature extraction": round(minutes(name)),
        }
    columns[DEFAULT_MODEL] |= {
        "Captions that name an object which no human caption does": checks["hallucinating"],
        "Everyday photographs whose caption has the right nouns*": checks["true"],
        "Unfamiliar subjects that are named correctly*": checks["named"],
    }
    return table(
        {"Measure": measure} | {f"`{name}`": found.get(measure) for name, found in columns.items()}
        for measure in columns[DEFAULT_MODEL]
    )


def cards() -> str:
    rows = []
    for row in score_rows(*shipped_models()):
        data = load_record(row["Run"])["data"]
        scores = {name: row[name] for name in ("BLEU-4", "CIDEr", "Parameters (M)")}
        rows.append(
            {"Model": f"`{row['Run']}`", "Test images": f"{data['images']:,} of {data['name']}"}
            | scores
        )
    return table(rows)


def saved_captions() -> dict[str, str]:
    """Each photograph on the book's front page, with the caption that is saved in its outputs."""
    cells = nbformat.read(ROOT / "book" / "00-welcome.ipynb", 4).cells
    (cell,) = (cell for cell in cells if "book.show_captions(" in cell.source)
    names = re.findall(r'"(\w+)"', cell.source.partition("shown = ")[2].splitlines()[0])
    texts = cell.outputs[-1].data["text/plain"].splitlines()
    return dict(zip(names, texts, strict=True))


def captioned_photographs() -> Drawing:
    """The photographs in a row, each cropped to a square, with its caption underneath."""
    drawing, shown, images = Drawing("Photographs and their captions"), saved_captions(), photos()
    pitch = int(WIDTH - MARGIN) // len(shown)
    for column, (name, caption) in enumerate(shown.items()):
        square = ImageOps.fit(images[name], (300, 300))
        box = drawing.photo(MARGIN + column * pitch, MARGIN, pitch - MARGIN, square)
        drawing.write(box.left, box.bottom + 14, textwrap.fill(caption, 16))
    return drawing


def captions() -> str:
    quoted = "; ".join(f"“{caption}”" for caption in saved_captions().values())
    return f"![Three photographs, with the model's caption under each: {quoted}.]({PICTURE})"


def published() -> str:
    systems = read_stamped(results_folder() / "published.json", "comparison", 1)["systems"]
    scores = {
        name.replace("-et-al-", " et al. ").capitalize(): (
            SIZES["val2014"]["test"],
            *(found[key] for key in ("b", "difference", "low", "high")),
        )
        for name, found in sorted(systems.items(), key=lambda item: item[1]["b"])
    }
    recent = load_measurement("onward-captioners")["systems"]["SmolVLM-256M"]
    lead, high, low = (-value for value in recent["gain"])  # the record has its lead over ours
    shared = recent["shared"]
    scores["SmolVLM-256M (2025)"] = (shared["images"], shared["CIDEr"], lead, low, high)
    return table(
        {
            "System": name,
            "Photographs": images,
            "Its CIDEr": cider,
            "Ours minus its": f"{lead:+.1f}",
            "95% interval": f"{low:+.1f} to {high:+.1f}",
        }
        for name, (images, cider, lead, low, high) in scores.items()
    )


def default_model_checks() -> dict[str, str]:
    """How often the default model's nouns are right, on three sets of photographs."""
    found, test = load_measurement("naming"), load_measurement("onward-audit")["systems"]
    shipped, sizes = (DEFAULT_MODEL, found["guidance"]), found["photographs"]
    row = next(row for row in found["rows"] if (row["model"], row["guidance"]) == shipped)
    hallucinating = test[DEFAULT_MODEL]["inventing"] / test[DEFAULT_MODEL]["images"]
    return {
        "true": f"{row['true']} of {sizes['everyday']}",
        "named": f"{row['named']} of {sizes['unfamiliar']}",
        "hallucinating": f"{hallucinating:.1%}",
    }


def truth() -> str:
    return (
        "We checked the default model on two sets of photographs from outside COCO. For {true} "
        "everyday photographs, its caption names the subject and nothing that is absent, by a "
        "lenient check that reads only the nouns. In the second set, the subjects are things that "
        "its training captions hardly mention, and it names the subject in {named}. Both sets "
        "helped to choose the model's settings, so these figures may flatter it. On COCO's test "
        "photographs, {hallucinating} of its captions name an object that no human caption of that "
        "photograph does."
    ).format(**default_model_checks())


def one_command() -> str:
    found = benchmark("benchmark-one-command")
    images = SIZES["train2014"]["train"] + SIZES["val2014"]["val"]
    quicker = images / benchmark("benchmark-epyc")["siglip_extraction"]["stored"]
    return (
        f"`capnb train {DEFAULT_MODEL} --data coco6k --out run` makes the default model from "
        f"{images:,} photographs in about an hour. On {found['hardware']['cores']} cores of an "
        f"{found['hardware']['processor']} without bfloat16, a run with one more epoch than the "
        f"recipe took {found['seconds'] / 60:.0f} minutes. Extracting the features took "
        f"{found['training_began'] / 60:.0f} of those minutes, and would take about "
        f"{quicker / 60:.0f} on a processor with bfloat16."
    )


def tricks() -> str:
    names = {
        "packing": "Packed captions, in a cross-entropy update",
        "prefixes": "Shared prefixes, in an SCST update on beams",
        "draw": "One random number for each sampled word, in an SCST update on samples",
    }
    return table(
        {"Trick": names[name], "With (s)": f"{s['with']:.2f}", "Without (s)": f"{s['without']:.2f}"}
        | {"Saves": f"{1 - s['with'] / s['without']:.0%}"}
        for name, s in benchmark("benchmark-tricks")["seconds"].items()
    )


def speedups() -> str:
    ratio = {name: row["ratio"] for name, row in benchmark()["steps"].items()}
    return (
        "At the CaMEL paper's size on a CPU, the package's training step is "
        f"{ratio['xe_step']:.1f} times as fast as that of an equally large `transformers` model. "
        f"Its beam search is {ratio['beam_search']:.1f} times as fast, and its reinforcement "
        f"learning step {ratio['scst_step']:.1f} times ([method](book/reference/speed.md))."
    )


def hardware() -> str:
    found = benchmark()
    return (
        "Measured on {cores} cores of an {processor} ({device}, {threads} threads) in {precision}, "
        "with torch {torch} and transformers {transformers}.".format(**found["hardware"])
        + f" Its quickest large matrix product runs at {found['product_gflops']:.0f} GFLOP/s there."
    )


def steps() -> str:
    return table(
        {
            "Step": f"`{name}`",
            "Ours (s)": f"{row['ours']:.3f}",
            "Peer (s)": f"{row['peer']:.3f}",
            "Ratio": f"{row['ratio']:.2f}×",
            "Share of peak speed": (share := row.get("share_of_product_rate")) and f"{share:.0%}",
        }
        for name, row in benchmark()["steps"].items()
    )


def components() -> str:
    found = benchmark()
    cell, rate, mesh, cold = (found[key] for key in ("cell", "extraction", "mesh", "cold_start"))
    rows = {
        "The searched cell against `nn.LSTMCell`": (
            f"{1e3 * cell['searched']:.0f} ms against {1e3 * cell['lstm']:.0f} ms"
        ),
        **{
            f"The mesh's cost in `{k}`": f"{v['mesh'] / v['plain'] - 1:+.0%}"
            for k, v in mesh.items()
        },
        "Extraction against the bare backbone": (
            f"{rate['stored']:.1f} against {rate['bare']:.1f} images/s "
            f"({rate['stored'] / rate['bare']:.0%})"
        ),
        "Extraction with SigLIP": f"{found['siglip_extraction']['stored']:.1f} images/s",
        "`capnb caption` from a cold process": f"{cold['caption']:.1f} s",
        "`capnb --help`": f"{cold['help']:.2f} s",
    }
    return table({"What": what, "Measured": value} for what, value in rows.items())


def scale() -> str:
    names = {
        "1x": "Flickr8k's size",
        "10x": "Ten times that",
        "coco_reward": "COCO's reward tables",
    }
    columns = {"Images": "images", "Set-up (s)": "prepare_seconds", "One pass (s)": "epoch_seconds"}
    return table(
        {"Case": names[name]}
        | {title: row.get(key) for title, key in columns.items()}
        | {"On disk (GB)": row.get("disk_gb"), "Peak memory (GB)": f"{row['peak_gb']:.2f}"}
        for name, row in benchmark()["scale"].items()
    )


def recipes() -> str:
    def summary(name: str) -> str:
        return (RECIPES / f"{name}.toml").read_text(encoding="utf-8").split("\n")[0].lstrip("# ")

    return table({"Recipe": f"`{name}`", "What it is": summary(name)} for name in listed_recipes())


def allowed(schema: dict) -> str:
    """A setting's JSON schema in words, so that the page says what the recipe really checks."""
    if "anyOf" in schema:
        return " or ".join(map(allowed, schema["anyOf"]))
    if values := schema.get("enum", [schema["const"]] if "const" in schema else []):
        return ", ".join(f"`{value}`" for value in values)
    if "prefixItems" in schema:
        return f"a pair, each {allowed(schema['prefixItems'][0])}"
    if "items" in schema:
        return f"a list, each {allowed(schema['items'])}"
    signs = {"minimum": "≥", "exclusiveMinimum": ">", "maximum": "≤", "exclusiveMaximum": "<"}
    limits = [f"{sign} {_number(schema[key])}" for key, sign in signs.items() if key in schema]
    kinds = {"boolean": "`true`, `false`", "null": "`none`", "string": "text", "cell": "a cell"}
    kind = schema.get("type", "cell")
    return f"{kinds.get(kind, kind)} {', '.join(limits)}".strip()


def _number(value: float) -> str:
    return {10**12: "10¹²", 2**64: "2⁶⁴"}.get(value) or f"{value:,f}".rstrip("0").rstrip(".")


def fields() -> str:
    def rows(section: type[settings.Settings]) -> Iterable[dict[str, object]]:
        schemas = section.model_json_schema()["properties"]
        for name, field in section.model_fields.items():
            default = "none" if field.default is None else field.default
            if field.description:
                yield {
                    "Setting": f"`{name}`",
                    "Default": None
                    if field.default_factory
                    else f"`{json.dumps(default)}`".replace('"', ""),
                    "Allowed": allowed(schemas[name]),
                    "Meaning": " ".join(field.description.split()),
                }

    sections = {"Top level": Recipe} | SECTIONS
    return "\n\n".join(f"### {title}\n\n{table(rows(one))}" for title, one in sections.items())


def commands() -> str:
    (choices,) = (a.choices for a in build_parser()._actions if a.dest == "command")
    parts = []
    for name, parser in choices.items():
        rows = []
        reading = [g._group_actions for g in parser._action_groups if "layout" in g.title]
        for action in (a for a in parser._actions[1:] if not any(a in g for g in reading)):
            usage = " ".join([*action.option_strings, action.metavar or ""]).strip()
            needed = " (required)" * bool(action.required and action.option_strings)
            meaning = re.sub(r"--[\w-]+", r"`\g<0>`", action.help)  # or the site prints a dash
            rows.append({"Argument": f"`{usage}`", "Meaning": meaning + needed})
        about = parser.description
        about += " It takes the [options for reading data](#Reading-data) too." * bool(reading)
        parts.append(f"### capnb {name}\n\n{about}\n\n{table(rows)}")
    return "\n\n".join(parts)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="change nothing; fail if any is stale")
    check = parser.parse_args().check
    makers = (scores, speedups, hardware, steps, components, scale, recipes, fields, commands)
    makers += (captions, cards, published, one_command, tricks, truth)
    by_name = {maker.__name__: maker for maker in makers}
    for page in [ROOT / "README.md", *sorted((ROOT / "book" / "reference").glob("*.md"))]:
        before = page.read_text(encoding="utf-8")
        after = BLOCK.sub(lambda block: f"{block[1]}\n{by_name[block[2]]()}\n\n{block[3]}", before)
        if after != before and check:
            sys.exit(f"{page.name} is out of date. Run scripts/reference.py.")
        if after != before:
            page.write_text(after, encoding="utf-8", newline="\n")
    if not check:
        (ROOT / PICTURE).write_text(captioned_photographs().svg(), encoding="utf-8", newline="\n")


if __name__ == "__main__":
    main()
