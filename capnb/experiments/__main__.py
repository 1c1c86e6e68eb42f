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

AGREEMENT = "expert-agreement"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m capnb.experiments", description=__doc__)
    parser.add_argument("names", nargs="*", help="only these experiments")
    parser.add_argument("--data", type=Path, help="Flickr8k's folder (default: download it)")
    options, known = parser.parse_args(), experiments()
    if unknown := set(options.names) - {*known, AGREEMENT}:
        raise CapnbError(f"There is no experiment {unknown.pop()}. They are: {', '.join(known)}.")
    folder = options.data or fetch_flickr8k()
    dataset = load_dataset(folder, warn=False)
    for name in options.names or [*known, AGREEMENT]:
        if name in record_names() or (results_folder() / f"{name}.json").exists():
            continue
        note(f"Running {name}.")
        if name == AGREEMENT:
            record_expert_agreement(dataset, folder)
        else:
            run_experiment(known[name], dataset)
        print(name, flush=True)


sys.exit(guarded(main))
