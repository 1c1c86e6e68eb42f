"""The standard caption metrics, on the papers' scale (×100)."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from pycocoevalcap.bleu.bleu import Bleu
from pycocoevalcap.cider.cider import Cider
from pycocoevalcap.rouge.rouge import Rouge

from capnb.data.words import split_words
from capnb.errors import CapnbError, CapnbWarning
from capnb.metrics import java as jars
from capnb.metrics.cider import CiderD

METRICS = ("BLEU-1", "BLEU-2", "BLEU-3", "BLEU-4", "METEOR", "ROUGE-L", "CIDEr", "SPICE")
Candidates = Mapping[Any, str]
References = Mapping[Any, Sequence[str]]
Tokenized = dict[int, list[str]]


def score(
    candidates: Candidates,
    references: References,
    *,
    meteor: bool = True,
    spice: bool = False,
    java: bool = True,
) -> dict[str, float | None]:
    """Score one caption for each image. A metric that was not computed is None.

    METEOR and the PTB tokenizer run where there is Java. Otherwise, or with `java=False`, our own
    tokenizer stands in.
    """
    if java and meteor and jars.java_version() is None:
        warnings.warn("METEOR needs Java, and none was found.", CapnbWarning, stacklevel=2)
    java = java and jars.java_version() is not None
    ours, theirs = _tokenized(candidates, references, java)
    texts = [caption for (caption,) in ours.values()], list(theirs.values())
    found = {name: overall for name, (overall, _) in _word_overlap(ours, theirs).items()}
    for name, wanted, run in (
        ("METEOR", meteor and java, jars.meteor),
        ("SPICE", spice, jars.spice),
    ):
        try:
            found |= {name: run(*texts)} if wanted else {}
        except CapnbError as error:  # the other metrics are still good
            warnings.warn(str(error), CapnbWarning, stacklevel=2)
    return {name: 100 * float(found[name]) if name in found else None for name in METRICS}


def score_each(
    candidates: Candidates, references: References, java: bool = False
) -> dict[str, np.ndarray]:
    """BLEU, ROUGE-L and CIDEr of each caption, in the order of `candidates`."""
    found = _word_overlap(*_tokenized(candidates, references, java))
    return {name: 100 * np.asarray(each) for name, (_, each) in found.items()}


def cider_each(captions: Sequence[str], references: Sequence[Sequence[str]]) -> np.ndarray:
    """The CIDEr of `score_each` alone, and much sooner."""
    cider = CiderD(map(split_words, texts) for texts in references)
    return 100 * cider(range(len(captions)), [split_words(caption) for caption in captions])


def _word_overlap(ours: Tokenized, theirs: Tokenized) -> dict[str, tuple[float, Sequence[float]]]:
    if len(ours) == 1:
        warnings.warn(
            "CIDEr is 0 for a single image: it weighs n-grams by their rarity among the images "
            "scored. Score more images, or fix the frequencies with capnb.metrics.CiderD.",
            CapnbWarning,
            stacklevel=3,
        )
    overall, each = Bleu(4).compute_score(theirs, ours, verbose=0)
    found = {f"BLEU-{n + 1}": (overall[n], each[n]) for n in range(4)}
    found["ROUGE-L"] = Rouge().compute_score(theirs, ours)
    return found | {"CIDEr": Cider().compute_score(theirs, ours)}


def _tokenized(candidates: Candidates, references: References, java: bool) -> tuple[Tokenized, ...]:
    _check(candidates, references)
    texts = list(dict.fromkeys(t for k, c in candidates.items() for t in (c, *references[k])))
    words = jars.ptb_tokenize(texts) if java else map(split_words, texts)
    tokenized = {text: " ".join(found) for text, found in zip(texts, words, strict=True)}
    ours = {i: [tokenized[caption]] for i, caption in enumerate(candidates.values())}
    theirs = {i: [tokenized[text] for text in references[key]] for i, key in enumerate(candidates)}
    if not any(text for texts in theirs.values() for text in texts):
        raise CapnbError("The references hold no words.")
    return ours, theirs


def _check(candidates: Candidates, references: References) -> None:
    if not (isinstance(candidates, Mapping) and isinstance(references, Mapping)):
        raise CapnbError("score takes {id: caption} and {id: [reference, ...]}.")
    if not candidates:
        raise CapnbError("There are no captions to score.")
    if missing := [key for key in candidates if not references.get(key)]:
        example = f" Their ids look like {next(iter(references))!r}." if references else ""
        raise CapnbError(
            f"{len(missing):,} images, such as {missing[0]!r}, have no references.{example}"
        )
    for key, caption in candidates.items():
        if not isinstance(caption, str):
            raise CapnbError(f"The caption of {key!r} must be one string, not {caption!r}.")
        if isinstance(references[key], str) or not all(isinstance(r, str) for r in references[key]):
            raise CapnbError(f"The references of {key!r} must be a list of strings.")
