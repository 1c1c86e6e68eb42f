"""`make results`: run each recorded experiment that has no record yet."""

import argparse
import sys
from pathlib import Path

from capnb.cli import guarded
from capnb.data.download import fetch_flickr8k
from capnb.data.load import load_dataset
from capnb.errors import CapnbError
from capnb.experiments.run import experiments, record_expert_agreement, run_experiment
from capnb.progress import note
from capnb.records import record_names, results_folder


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m capnb.experiments", description=__doc__)
    parser.add_argument("names", nargs="*", help="only these experiments")
    parser.add_argument("--data", type=Path, help="Flickr8k's folder (default: download it)")
    options, known = parser.parse_args(), experiments()
    if unknown := set(options.names) - known.keys():
        raise CapnbError(f"There is no experiment {unknown.pop()}. They are: {', '.join(known)}.")
    folder = options.data or fetch_flickr8k()
    dataset = load_dataset(folder, warn=False)
    for name in options.names or known:
        if name not in record_names():
            note(f"Running {name}.")
            run_experiment(known[name], dataset)
            print(results_folder() / name, flush=True)
    if not options.names and not (results_folder() / "expert-agreement.json").exists():
        record_expert_agreement(dataset, folder)


sys.exit(guarded(main))
