"""Loading a CLIP model through open_clip, and never with random weights."""

from pathlib import Path
from typing import Any

from capnb.errors import CapnbError
from capnb.features.hub import model_folder


def load_clip(name: str, pretrained: str | None, weights: str | None) -> Any:
    """`weights` is a checkpoint file for `name`, or a folder with an `open_clip_config.json`."""
    import open_clip

    options: dict[str, Any] = {}
    if weights and not Path(weights).exists():
        raise CapnbError(f"The CLIP weights {weights} do not exist.")
    if weights and Path(weights).is_dir():
        name, weights = f"local-dir:{weights}", None
    elif pretrained:
        published = open_clip.get_pretrained_cfg(name, pretrained)
        if not published:
            raise CapnbError(f"open_clip has no weights {pretrained!r} for {name!r}.")
        if published.get("quick_gelu") and not name.endswith("-quickgelu"):
            raise CapnbError(f"These weights were trained with QuickGELU: use {name}-quickgelu.")
        if not weights:
            owner, repository, *file = published["hf_hub"].split("/")
            checkpoint = "".join(file) or "open_clip_model.safetensors"
            weights = str(model_folder(f"{owner}/{repository}", files=[checkpoint]) / checkpoint)
        options["force_preprocess_cfg"] = {key: published[key] for key in ("mean", "std")}
    elif not weights:
        raise CapnbError(f"{name} needs backbone.pretrained (such as openai) or backbone.weights.")
    try:
        return open_clip.create_model(name, weights, require_pretrained=True, **options).eval()
    except Exception as error:  # a missing, damaged or mismatched checkpoint
        raise CapnbError(f"open_clip could not load {name}: {str(error)[:300]}") from error
