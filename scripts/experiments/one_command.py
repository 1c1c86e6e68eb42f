"""The time that one command takes from photographs to the default model. Keep the machine idle."""

import os
import re
import subprocess
import sys
import tempfile
import time

from capnb.files import stamp
from capnb.runtime import Runtime
from experiments.plan import Job, Row

COMMAND = "capnb train camel-coco6k --data coco6k --out run"


def from_photographs(job: Job) -> Row:
    """With the backbone downloaded, and no features stored."""
    with tempfile.TemporaryDirectory() as folder:
        variables = {"CAPNB_CACHE": folder, "CAPNB_DATA": str(job.coco_folder or "")}
        command, began = [sys.executable, "-m", *COMMAND.split()], time.monotonic()
        options = {"cwd": folder, "env": os.environ | variables, "stderr": subprocess.PIPE}
        with subprocess.Popen(command, text=True, **options) as process:
            return milestones([(time.monotonic() - began, line) for line in process.stderr])


def milestones(log: list[tuple[float, str]]) -> Row:
    """From each line that the command printed, and the second at which it did."""
    scores = [(second, re.search(r"validation CIDEr .*target ([\d.]+)", s)) for second, s in log]
    return stamp("benchmark", 1) | {
        "timed": COMMAND,
        "hardware": Runtime().hardware(),
        "training_began": round(next(second for second, s in log if "Training on" in s)),
        "seconds": round(log[-1][0]),
        "validations": [[round(second), float(found[1])] for second, found in scores if found],
    }
