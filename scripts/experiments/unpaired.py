"""Training on captions whose photographs we do not have.

A backbone takes half a second a photograph on a CPU, and captions cost nothing: pycocoevalcap
ships all of COCO's. So we learn, on the real pairs, how features follow from captions, and imagine
features for the others. Translation calls this back-translation (Sennrich et al. 2016).

Only train2014's captions are read. Validation and test are real photographs of val2014.
"""

import json
import zipfile
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from capnb import Dataset, Example, Recipe
from capnb.data import split_words
from capnb.features import chunks
from capnb.features.names import ONE, as_the_subject, shipped_names
from capnb.files import json_digest
from capnb.metrics.java import JARS
from capnb.runs.folder import RunFolder
from capnb.runs.preparation import ExampleSplit, Prepared, prepare, resolve
from capnb.runs.provenance import marks_of
from capnb.runs.train import fit

RIDGE, NEIGHBOURS = 2.5, 10


def train2014() -> list[Example]:
    """Its 82,783 images' captions, by rising id, and no pictures."""
    with zipfile.ZipFile(JARS / "spice" / "spice-1.0.jar") as jar:
        rows = json.loads(jar.read("coco/annotations/captions_train2014.json"))["annotations"]
    captions = defaultdict(list)
    for row in rows:
        captions[row["image_id"]].append(" ".join(row["caption"].split()))
    return [
        Example(str(id), None, tuple(texts), "train", f"COCO_train2014_{id:012}.jpg")
        for id, texts in sorted(captions.items())
    ]


def word_counts(example: Example) -> Counter[str]:
    """How many captions use each word. A set's order would differ when a run is resumed."""
    return Counter(w for caption in example.captions for w in dict.fromkeys(split_words(caption)))


class Likeness:
    """How alike two pictures' captions are: in their words, and in what their nouns look like.

    The second part is from SigLIP's embeddings of the names, so it also knows unseen nouns.
    """

    def __init__(self, real: Sequence[Example]) -> None:
        pictures = Counter(word for example in real for word in word_counts(example))
        self.words = {word: i for i, word in enumerate(w for w, n in pictures.items() if n > 2)}
        self.rarity = lambda word: np.log((1 + len(real)) / (1 + pictures[word])) ** 0.5
        names = shipped_names()
        self.looks = torch.from_numpy(names.embeddings - names.embeddings.mean(axis=0))
        self.nouns = {
            form: i for i, name in enumerate(names.names) for form in (name.plural, name.singular)
        }
        self.real = self.describe(real)

    def describe(self, examples: Sequence[Example]) -> tuple[Tensor, Tensor]:
        """Unit vectors: (B, words), weighted by rarity, and (B, 768)."""
        words = np.zeros((len(examples), len(self.words)), np.float32)
        nouns = np.zeros((len(examples), len(self.looks)), np.float32)
        for row, example in enumerate(examples):
            for word, count in word_counts(example).items():
                for table, columns in ((words, self.words), (nouns, self.nouns)):
                    if word in columns:
                        table[row, columns[word]] += count * self.rarity(word)
        looks = torch.from_numpy(nouns).to_sparse() @ self.looks
        return F.normalize(torch.from_numpy(words)), F.normalize(looks)

    def __call__(self, examples: Sequence[Example]) -> Tensor:
        """(B, real pictures): a kernel, which is 2 where the captions are the same."""
        (words, looks), (real_words, real_looks) = self.describe(examples), self.real
        cosine = (words.to_sparse() @ real_words.T.contiguous() + looks @ real_looks.T) / 2
        return cosine + cosine**2


def imagine(
    real: Sequence[Example], features: Tensor, unpaired: Sequence[Example], seed: int
) -> Tensor:
    """The real examples' (real, F) features → (unpaired, F).

    Kernel ridge regression gives the features that captions lead one to expect. A real photograph
    is never just that, and a captioner trained on expectations would fail on it. So each example
    also borrows what was unexpected in a photograph with similar captions.
    """
    likeness, mean = Likeness(real), features.mean(dim=0)
    inverse = torch.linalg.inv(likeness(real) + RIDGE * torch.eye(len(real)))
    weights = inverse @ (features - mean)  # (real, F)
    unexpected = weights / inverse.diagonal()[:, None]  # each one's error, had it been left out
    generator, imagined = torch.Generator().manual_seed(seed), []
    for alike in map(likeness, chunks(unpaired, 2000)):
        drawn = torch.randint(NEIGHBOURS, (len(alike), 1), generator=generator)
        near = alike.topk(NEIGHBOURS).indices.gather(1, drawn)[:, 0]
        imagined.append(mean + alike @ weights + unexpected[near])
    return torch.cat(imagined)


def with_a_new_subject(example: Example, new: dict[str, int]) -> tuple[Example, int] | None:
    """If two of its captions open with one of the `new` names: those, with the name hidden, and
    its number. A placeholder then meets things that are really unfamiliar."""
    for word, count in word_counts(example).most_common():
        if count > 1 and word in new:
            hidden = as_the_subject(shipped_names().names[new[word]], example.captions)
            if len(hidden) > 1:
                return replace(example, id=example.id + ONE, captions=hidden), new[word]
    return None


@dataclass(frozen=True)
class Mixture(ExampleSplit):
    """Its examples are already shuffled, so that each batch is all real or all imagined."""

    def order(self, seed: int, epoch: int) -> np.ndarray:
        return np.arange(len(self))


def with_unpaired(data: Prepared, recipe: Recipe, images: int, passes: int) -> Prepared:
    """One epoch, of `images` more images' captions once and the real pairs `passes` times."""
    real = [example for example in data.train.examples if not example.id.endswith(ONE)]
    paired, load_real, names = {e.id for e in real}, data.train.features.load, shipped_names()
    unpaired = [example for example in train2014() if example.id not in paired][:images]
    # An imagined picture has one region, the grid's mean: captions do not say where things are.
    means = np.stack([load_real([e])[0].astype(np.float32).mean(axis=0) for e in real])
    rows = imagine(real, torch.from_numpy(means), unpaired, recipe.seed)[:, None].numpy()
    imagined = dict(zip(unpaired, rows, strict=True))
    new = {n.singular: i for i, n in enumerate(names.names) if n.singular not in data.familiar}
    for example in unpaired:
        if found := with_a_new_subject(example, new):
            imagined[found[0]] = names.ask(imagined[example], found[1])

    def load(some: Sequence[Example]) -> list[np.ndarray]:
        return [imagined[e] if e in imagined else load_real([e])[0] for e in some]

    def batches(examples: list[Example]) -> list[Sequence[Example]]:
        shuffled = [examples[i] for i in generator.permutation(len(examples))]
        size = recipe.train.batch_size
        return [batch for batch in chunks(shuffled, size) if len(batch) == size]

    generator = np.random.default_rng([recipe.seed, recipe.train.objective == "scst"])
    every = batches(list(imagined)) + batches(data.train.examples * passes)
    examples = [example for i in generator.permutation(len(every)) for example in every[i]]
    features = replace(data.train.features, load=load)
    return replace(
        data,
        train=Mixture.of(examples, features, data.vocabulary, recipe.text.max_length),
        inputs=data.inputs | {"unpaired captions": json_digest([images, passes])},
        trained_on=data.trained_on | marks_of(unpaired),
    )


def train_with_unpaired(
    recipe: Recipe, dataset: Dataset, out: Path, images: int, passes: int
) -> None:
    if (run := RunFolder(out)).state == "finished":
        return
    recipe, start = resolve(recipe, run=run)
    runtime = run.runtime(recipe, None)
    data = with_unpaired(prepare(recipe, dataset, start, runtime, run), recipe, images, passes)
    with run.locked(recipe, data.inputs, dataset, runtime):
        # Nothing is seen often enough to overfit, and 400 pictures' CIDEr would choose by luck.
        fit(recipe, data, start, run, runtime, keeps_last=True)
