"""Openly licensed photographs that scikit-image ships."""

from PIL import Image

CREDIT = (
    "Photographs, through scikit-image: camera by Lav Varshney, cat by Stéfan van der Walt and "
    "coffee by Rachel Michetti (all CC0); astronaut by NASA and rocket by SpaceX (public domain)."
)


def photos() -> dict[str, Image.Image]:
    import skimage.data

    names = ("camera", "astronaut", "cat", "coffee", "rocket")
    return {name: Image.fromarray(getattr(skimage.data, name)()).convert("RGB") for name in names}
