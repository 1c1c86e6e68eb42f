"""The reward of self-critical training and of the search: CIDEr-D from token ids."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from capnb.data.vocabulary import END, Vocabulary
from capnb.data.words import split_words
from capnb.metrics.cider import END_WORD, CiderD


class Reward:
    """With `count_end`, a caption must also stop where its references do to earn their last
    n-grams. Without it, breaking off at "with a" costs nothing."""

    def __init__(
        self, references: Iterable[Iterable[str]], vocabulary: Vocabulary, count_end: bool = True
    ) -> None:
        self.vocabulary, self.ending = vocabulary, [END_WORD] * count_end
        self.cider = CiderD((split_words(c) + self.ending for c in image) for image in references)

    def words(self, ids: list[int]) -> list[str]:
        return split_words(self.vocabulary.decode(ids)) + self.ending * (END in ids)

    def __call__(self, images: Sequence[int], captions: Tensor) -> Tensor:
        """(B, K, T) captions of the images with these numbers → (B, K) rewards, in float64."""
        owners = [image for image in images for _ in range(captions.shape[1])]
        scores = self.cider(owners, [self.words(ids) for ids in captions.flatten(0, 1).tolist()])
        return torch.from_numpy(scores).view(captions.shape[:2])
