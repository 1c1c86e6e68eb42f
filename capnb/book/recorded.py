"""Tables of the recorded Flickr8k runs."""

from capnb.book.display import FLICKR8K, RECORDED, table
from capnb.experiments.evidence import claims, score_rows, weigh


def scores(*names: str, text: str) -> None:
    table(score_rows(*names), f"{FLICKR8K}. {text}", RECORDED)


def verdicts(*names: str) -> None:
    known = claims()
    text = (
        f"“Paper” is CIDEr on COCO, as reported by the paper. “Here” is CIDEr on the {FLICKR8K}; "
        "± is the standard deviation over runs. Brackets hold a 95% interval over test images."
    )
    table([weigh(known[name]) for name in names], text, RECORDED)
