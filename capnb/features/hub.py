"""Finding pretrained weights: in a folder, in the Hugging Face cache, or on the hub."""

import os
from collections.abc import Sequence
from pathlib import Path

from capnb.errors import CapnbError
from capnb.progress import note

MODEL_FILES = ("config.json", "model.safetensors")
CONNECT_SECONDS = 10


def model_folder(name: str, local: str | None = None, files: Sequence[str] = MODEL_FILES) -> Path:
    """A folder that holds `files`. Weights that are already here never touch the network."""
    if local and not Path(local).is_dir():
        raise CapnbError(f"The folder of weights {local} does not exist.")
    mirror = os.environ.get("CAPNB_WEIGHTS")
    for folder in (local, name, mirror and Path(mirror) / Path(name).name):
        if folder and Path(folder).is_dir():
            if missing := [file for file in files if not (Path(folder) / file).is_file()]:
                raise CapnbError(f"{folder} has no {' and no '.join(missing)}.")
            return Path(folder)

    import huggingface_hub as hub

    try:
        cached = [hub.try_to_load_from_cache(name, file) for file in files]
        if all(isinstance(path, str) for path in cached):
            return Path(str(cached[0])).parent
        require_reachable(name, files[0])
        note(f"Downloading {name}.")
        return [Path(hub.hf_hub_download(name, file)).parent for file in files][0]
    except Exception as error:  # the client raises its own errors and its HTTP library's
        raise CapnbError(
            f"The weights of {name} are not on this machine and could not be downloaded "
            f"({type(error).__name__}). Copy {' and '.join(files)} from huggingface.co/{name} into "
            f"a folder named {Path(name).name}, and set CAPNB_WEIGHTS to the folder above it."
        ) from error


def require_reachable(repository: str, file: str) -> None:
    """One request with a short limit, where a download would retry for minutes."""
    import huggingface_hub as hub

    hub.get_hf_file_metadata(hub.hf_hub_url(repository, file), timeout=CONNECT_SECONDS)
