"""Run a copy of the chapters under nbmake, then build the book from it into `_build/html`."""

import argparse
import html
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import nbformat
import yaml

ROOT = Path(__file__).resolve().parents[1]
SOURCE = ROOT / "build" / "source"  # nbmake passes over anything under _build
WIDGET_VIEW = "application/vnd.jupyter.widget-view+json"
Stages = list[list[list[Path]]]  # stages run in turn; a stage's lanes of chapters, side by side


def copy_sources() -> list[Path]:
    shutil.rmtree(SOURCE, ignore_errors=True)
    shutil.copytree(ROOT / "book", SOURCE / "book", ignore=shutil.ignore_patterns(".*"))
    for name in ("_config.yml", "_toc.yml"):
        shutil.copy(ROOT / name, SOURCE)
    return sorted((SOURCE / "book").glob("*.ipynb"))


def in_stages(chapters: list[Path]) -> Stages:
    """Share out the quick chapters, whose models are too small to keep two cores busy alone."""

    def numbered(*numbers: int) -> list[Path]:
        return [chapter for chapter in chapters if int(chapter.name[:2]) in numbers]

    features = numbered(3, 5)  # these fill the store that the others read
    autocaption, both_papers, own_data = numbered(9, 10, 11), numbered(12), numbered(14)
    rest = [c for c in chapters if c not in features + autocaption + both_papers + own_data]
    return [[features], [autocaption, rest], [both_papers, own_data]]


def run(chapters: list[Path], profile: str, data: str | None) -> None:
    environment = os.environ | {"CAPNB_PROFILE": profile, "CAPNB_QUIET": "1"}
    environment["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"  # or a first download leaves dead bars
    if data:
        environment["CAPNB_DATA"] = str(Path(data).resolve())
    if profile == "quick":  # its runs are short, so they are always made by today's code
        shutil.rmtree(runs := ROOT / "build" / "runs", ignore_errors=True)
        environment["CAPNB_RUNS"] = str(runs)
    # The kernel must be this environment's Python, whatever else is on the path.
    environment["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), environment["PATH"]])
    limit = 900 if profile == "quick" else 30 * 86400
    options = ["--nbmake", "--overwrite", f"--nbmake-timeout={limit}", "--durations=0", "-q"]
    for stage in in_stages(chapters) if profile == "quick" else [[chapters]]:
        threads = {"OMP_NUM_THREADS": "1"} if len(stage) > 1 else {}
        command = [sys.executable, "-m", "pytest", *options]
        lanes = [subprocess.Popen([*command, *lane], env=environment | threads) for lane in stage]
        if failure := max(abs(lane.wait()) for lane in lanes):
            sys.exit(failure)


def tidy(path: Path, repository: str) -> None:
    """Drop what differs from run to run, and widgets, which are dead without their kernel."""
    notebook = nbformat.read(path, 4)
    notebook.metadata = {
        "kernelspec": notebook.metadata.kernelspec,
        "language_info": {"name": "python"},
    }
    for cell in notebook.cells:
        cell.metadata.pop("execution", None)
        cell.source = re.sub(
            r'(?m)^REPOSITORY = ".*?"', f'REPOSITORY = "{repository}"', cell.source
        )
        for output in cell.get("outputs", ()):
            output.get("data", {}).pop(WIDGET_VIEW, None)
    nbformat.write(notebook, path)


def keep_alt_text(path: Path) -> None:
    """The book's builder drops an image output's alternative text, but leaves HTML alone."""
    notebook = nbformat.read(path, 4)
    for output in (output for cell in notebook.cells for output in cell.get("outputs", ())):
        if alt := output.get("metadata", {}).get("image/png", {}).get("alt"):
            source = "data:image/png;base64," + output.data.pop("image/png")
            output.data["text/html"] = f'<img src="{source}" alt="{html.escape(alt)}">'
    nbformat.write(notebook, path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--profile", default="quick", choices=("quick", "flickr8k", "coco"))
    parser.add_argument("--data", help="the data's folder")
    parser.add_argument("--refresh", action="store_true", help="also save the outputs into book/")
    parser.add_argument("--no-run", action="store_true", help="build from the saved outputs")
    options = parser.parse_args()
    if options.refresh and options.profile != "quick":
        parser.error("only quick outputs are saved: the others hold other people's photographs")
    chapters = copy_sources()
    if not options.no_run:
        run(chapters, options.profile, options.data)
    config = yaml.safe_load((ROOT / "_config.yml").read_text(encoding="utf-8"))
    for chapter in chapters:
        tidy(chapter, os.environ.get("CAPNB_REPOSITORY") or config["repository"]["url"])
        if options.refresh:
            shutil.copy(chapter, ROOT / "book")
        keep_alt_text(chapter)
    shutil.rmtree(ROOT / "_build" / "html", ignore_errors=True)
    builder = [sys.executable, "-c", "from jupyter_book.cli.main import main; main()", "build"]
    flags = ["--all", "--warningiserror", "--keep-going", "--quiet", "--path-output", str(ROOT)]
    subprocess.run([*builder, str(SOURCE), *flags], check=True)


if __name__ == "__main__":
    try:
        main()
    except subprocess.CalledProcessError as error:
        sys.exit(error.returncode)
