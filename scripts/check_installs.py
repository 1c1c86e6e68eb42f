"""Install from a wheel and from a git URL into clean environments, and use each from elsewhere."""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

import skimage.data

ROOT = Path(__file__).resolve().parents[1]


def check(source: str, folder: Path, chapters: str) -> None:
    venv.create(folder / "env", with_pip=True)
    programs = folder / "env" / ("Scripts" if os.name == "nt" else "bin")
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}

    def run(program: str, *arguments: object, path: str = os.environ["PATH"]) -> None:
        print(program, *arguments, flush=True)
        command = [str(programs / program), *map(str, arguments)]
        variables = environment | {"PATH": os.pathsep.join([str(programs), path])}
        subprocess.run(command, cwd=folder, env=variables, check=True)

    install = (
        "python",
        "-m",
        "pip",
        "install",
        "--quiet",
        "--no-compile",
        "-c",
        ROOT / "requirements.txt",
    )
    run(*install, f"capnb @ {source}")
    shutil.copy(Path(skimage.data.__file__).parent / "astronaut.png", folder)
    # Neither Java nor any of the book's tools is within reach of these two.
    run("capnb", "caption", "astronaut.png", path="")
    short = (
        "--set",
        "train.max_steps=3",
        "--set",
        "data.train_images=20",
        "--set",
        "data.val_images=10",
    )
    run("capnb", "train", "camel-scenes-xe", "--data", "scenes", "--out", "run", *short, path="")
    run(*install, f"capnb[notebooks] @ {source}", "nbmake")
    run("capnb", "notebooks", "chapters")
    chosen = sorted((folder / "chapters").glob(f"{chapters}.ipynb"))
    run("python", "-m", "pytest", "-q", "--nbmake", "--nbmake-timeout=900", *chosen)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--chapters", default="*", help="a pattern for the chapters to run")
    parser.add_argument("--only", choices=("wheel", "git"), help="check just one of the two")
    options = parser.parse_args()
    for kind in [options.only] if options.only else ["wheel", "git"]:
        with tempfile.TemporaryDirectory() as folder:
            # Older pips accept a URL after a name only if it has a host.
            source = "git+" + ROOT.as_uri().replace("file://", "file://localhost", 1)
            if kind == "wheel":
                build = [sys.executable, "-m", "build", "--wheel", "-o", folder, ROOT]
                subprocess.run(build, check=True)
                source = next(Path(folder).glob("*.whl")).as_uri()
            check(source, Path(folder), options.chapters)
        print(f"The {kind} install works.")


if __name__ == "__main__":
    main()
