"""Write `data/names/embeddings.safetensors` again, after a change to `names.csv`.

SigLIP's text tower embeds every name, which takes about eight minutes on one core.
"""

import numpy as np
import safetensors.numpy

from capnb.features.names import embed, shipped_names
from capnb.files import shipped_folder


def main() -> None:
    embeddings = embed([name.text for name in shipped_names()])
    # Only a row's direction matters, so each is scaled to fill 8 bits and no scale is kept.
    scaled = 127 * embeddings / np.abs(embeddings).max(axis=1, keepdims=True)
    file = shipped_folder("data") / "names" / "embeddings.safetensors"
    safetensors.numpy.save_file({"int8": scaled.round().astype(np.int8)}, file)


if __name__ == "__main__":
    main()
