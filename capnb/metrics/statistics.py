"""How far a difference in score can be trusted, and how well scores agree with people."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from capnb.data.text import read_text
from capnb.metrics.scores import score_each


def paired_bootstrap(
    a: np.ndarray, b: np.ndarray, draws: int = 10_000, seed: int = 0
) -> tuple[float, float, float]:
    """mean(a − b) over images, and its 95% interval from redrawing the images with replacement."""
    gaps, generator = np.asarray(a) - np.asarray(b), np.random.default_rng(seed)
    means = [generator.choice(gaps, len(gaps)).mean() for _ in range(draws)]
    low, high = np.percentile(means, [2.5, 97.5])
    return float(gaps.mean()), float(low), float(high)


def expert_agreement(
    ratings_file: Path, references: Mapping[str, Sequence[str]], java: bool
) -> dict[str, object]:
    """Kendall's τ-c (×100) between each metric and Flickr8k's expert ratings.

    Three experts rated from 1 to 4 how well a caption describes an image. An image's own captions
    are left out as candidates, because they are among its references.
    """
    from scipy.stats import kendalltau

    candidates, theirs, ratings = {}, {}, list[int]()
    for line in read_text(ratings_file).splitlines():
        image, caption_id, *given = line.split("\t")
        source, _, number = caption_id.partition("#")
        for rating in given if source != image else ():
            candidates[len(ratings)] = references[source][int(number)]
            theirs[len(ratings)] = references[image]
            ratings.append(int(rating))
    scores, rated = score_each(candidates, theirs, java), np.array(ratings)
    tau = {
        name: 100 * kendalltau(each, rated, variant="c").statistic for name, each in scores.items()
    }
    spread = {
        name: [
            np.percentile(each[rated == r], [5, 25, 50, 75, 95]).round(2).tolist()
            for r in range(1, 5)
        ]
        for name, each in scores.items()
    }
    return {"ratings": len(ratings), "kendall_tau": tau, "percentiles_by_rating": spread}
