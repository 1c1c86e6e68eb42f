"""Naming what the training captions never did.

SigLIP embeds pictures and texts in one space, so it can choose among thousands of nouns. Its
embedding of the picture, the summary, ends each row of the features. To ask a captioner for a
name, the name's embedding is added to the summary. The captioner has learned to answer with a
placeholder, which is then filled in.
"""

import csv
import functools
import itertools
import re
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import numpy as np
import safetensors.numpy
import torch

from capnb.data import Example, split_words
from capnb.errors import CapnbError
from capnb.features.extract import Features
from capnb.features.text_models import TextModel
from capnb.files import shipped_folder
from capnb.settings import NamingSettings

BACKBONE, PROMPT = "google/siglip-base-patch16-224", "a photo of a {}."
SCALE = 117.3  # SigLIP's own, from a cosine to a logit
SEEN = 100  # SigLIP is taken to see this many of the names in a picture, and no others
ONE, MANY = PLACEHOLDERS = "#name", "#names"
PERSON = set("person man woman boy girl child kid baby lady guy player".split())
PEOPLE = PERSON | set("people men women boys girls children kids babies players".split())
_NOT_ADJECTIVES = set("of in on at to with by and near from is".split())
_MEASURES = set("cup glass bottle piece slice".split())  # "of" then takes the singular
_LINKS = set(  # a phrase starts at the first of a run of these
    "in on at to with by near from next under behind through is are that while sitting standing "
    "laying holding eating riding wearing walking flying playing looking grazing parked".split()
)
_NO_NOUN = "|".join([r"\w+(ing|ed|s)", "next", "are", *_NOT_ADJECTIVES])
_SUBJECT = re.compile(rf"(\S+ ){{,5}}{ONE}s?([.,]|\W*$| ({_NO_NOUN})\b)")  # in the first six words


@dataclass(frozen=True)
class Name:
    singular: str
    plural: str
    article: str  # "a", "an", or none: for "lava" and "scissors"
    frequency: float = 4.0  # Zipf's scale, up to 4: a common word beats a rare one that also fits
    kind: str = ""  # "animal", or "role": the only names that may stand for a person
    unseen: frozenset[str] = frozenset()  # in one picture: the nouns that SigLIP does not see there

    def fill(self, words: Sequence[str]) -> list[str]:
        """a · #name → an · otter. A word that goes becomes "", so the rest keep their places."""
        words = list(words)
        gaps = [i for i, word in enumerate(words) if word in PLACEHOLDERS]
        if self.kind == "role":  # no placeholder: whatever fits "a man" fits "an astronaut"
            gaps += [i for i, word in enumerate(words) if word in PERSON][:1]
        for i in gaps:
            before, last = ["", "", *words[:i]][-2:]  # a plate of prawns, but a cup of espresso
            many = before not in _MEASURES if last == "of" else words[i] == MANY
            words[i] = self.plural if many else self.singular
            for j in reversed(range(i)):  # back over any adjectives, to the article
                if words[j] in ("a", "an") and (j == i - 1 or not self.article):
                    words[j] = self.article
                if words[j] in ("a", "an", "", *_NOT_ADJECTIVES):
                    break
        return self._without_guesses(words, max(gaps)) if gaps else words

    def _without_guesses(self, words: list[str], subject: int) -> list[str]:
        """Around an unfamiliar subject the model guesses, so a later phrase goes if it has a noun
        that SigLIP does not see: a puma · in front of a giraffe · in a field → a puma in a field"""
        later = range(subject + 1, len(words))
        starts = [i for i in later if words[i] in _LINKS and words[i - 1] not in _LINKS]
        for start, end in itertools.pairwise([*starts, len(words)]):
            if self.unseen.intersection(words[start:end]):
                words[start:end] = [""] * (end - start)
        return words

    def hide(self, caption: str) -> str:
        """an otter → a #name"""
        caption = re.sub(rf"\ban(?= {self.singular}\b)", "a", caption.lower())
        caption = re.sub(rf"(?<![\w-]){self.singular}(?![\w-])", ONE, caption)
        return re.sub(rf"(?<![\w-]){self.plural}(?![\w-])", MANY, caption)


THING = Name("thing", "things", "a")  # fills a placeholder that nobody asked for


@dataclass(frozen=True, eq=False)
class Names:
    names: list[Name]
    embeddings: np.ndarray  # (names, E), each of length 1

    def probabilities(self, features: Sequence[np.ndarray]) -> np.ndarray:
        """(B, names): how likely each name is to be the one for each picture."""
        summaries = np.stack([regions[0, -self.embeddings.shape[1] :] for regions in features])
        logits = SCALE * summaries.astype(np.float32) @ self.embeddings.T + self._frequencies
        return torch.from_numpy(logits).softmax(dim=1).numpy()

    @functools.cached_property
    def _frequencies(self) -> np.ndarray:
        return np.array([name.frequency for name in self.names], np.float32)

    def ask(self, regions: np.ndarray, number: int) -> np.ndarray:
        """One picture's (N, F) features, with a request for the name of that number."""
        asked = regions.astype(np.float32)
        asked[:, -self.embeddings.shape[1] :] += self.embeddings[number]
        return asked.astype(regions.dtype)

    def best_new(
        self, features: Sequence[np.ndarray], familiar: Collection[str]
    ) -> tuple[np.ndarray, np.ndarray]:
        """The number of each picture's best name, and its novelty: 0 if that name is familiar,
        and otherwise the probability of all the new names together."""
        chances = self.probabilities(features)
        new = np.array([name.singular not in familiar for name in self.names])
        best = chances.argmax(axis=1)
        return best, new[best] * chances.sum(axis=1, where=new)

    def in_picture(self, regions: np.ndarray, number: int) -> Name:
        """The name of that number, and the nouns that this picture's caption should do without."""
        order = np.argsort(-self.probabilities([regions])[0])
        seen, unseen = (
            {form for i in some for form in (self.names[i].singular, self.names[i].plural)}
            for some in np.split(order, [SEEN])
        )
        return replace(self.names[number], unseen=frozenset(unseen - seen))

    def including(self, words: Sequence[str], device: torch.device) -> "Names":
        """These names, and a reader's own, which SigLIP's text tower embeds now."""
        import inflect  # slow to import

        if isinstance(words, str) or not all(isinstance(w, str) and w.strip() for w in words):
            raise CapnbError('names= takes a list of nouns, as in names=["quokka"].')
        own, english = sorted({" ".join(word.split()) for word in words}), inflect.engine()
        kept = [i for i, name in enumerate(self.names) if name.singular not in own]
        names = [Name(word, english.plural_noun(word), english.a(word).split()[0]) for word in own]
        embeddings = np.vstack([self.embeddings[kept], embed(own, device)])
        return Names([self.names[i] for i in kept] + names, embeddings)


@torch.no_grad()
def embed(words: Sequence[str], device: torch.device) -> np.ndarray:
    tower, prompts = TextModel(BACKBONE, device), [PROMPT.format(w.lower()) for w in words]
    rows = torch.cat([tower(prompts[i : i + 16]) for i in range(0, len(prompts), 16)])
    return torch.nn.functional.normalize(rows.float()).cpu().numpy()


@functools.cache
def shipped_names() -> Names:
    folder = shipped_folder("data") / "names"
    with open(folder / "names.csv", encoding="utf-8", newline="") as file:
        names = [
            Name(singular, plural, article, float(frequency), kind)
            for singular, plural, article, frequency, kind in list(csv.reader(file))[1:]
        ]
    rows = safetensors.numpy.load_file(folder / "embeddings.safetensors")["int8"].astype(np.float32)
    return Names(names, rows / np.linalg.norm(rows, axis=1, keepdims=True))


def teach_placeholders(
    examples: list[Example], features: Features, settings: NamingSettings
) -> tuple[list[Example], Features, set[str]]:
    """Extra training examples, features that ask for their names, and the familiar names.

    A picture gives an example if its captions open with one of SigLIP's first choices for it. A
    name is familiar if the captions often use it, or if it was the first choice for several
    pictures: the model has its own words for those.
    """
    names, firsts, taught = shipped_names(), Counter[str](), Counter[int]()
    asked: dict[str, tuple[Example, int]] = {}  # by an extra example's id: its original, and name
    extra = []
    for example in examples:
        best = np.argsort(-names.probabilities(features.load([example]))[0])[:5].tolist()
        firsts[names.names[best[0]].singular] += 1
        for number in (n for n in best if taught[n] < settings.examples_per_name):
            hidden = as_the_subject(names.names[number], example.captions)
            if hidden:
                extra.append(replace(example, id=example.id + ONE, captions=hidden))
                asked[extra[-1].id] = example, number
                taught[number] += 1
                break

    def load_one(example: Example) -> np.ndarray:
        original, number = asked.get(example.id, (example, None))
        (regions,) = features.load([original])
        return regions if number is None else names.ask(regions, number)

    words = [word for e in examples for caption in e.captions for word in split_words(caption)]
    uses = Counter(words) + Counter(map(" ".join, itertools.pairwise(words)))
    familiar = {
        name.singular
        for name in names.names
        if firsts[name.singular] >= settings.familiar_pictures
        or sum(uses[form] for form in {name.singular, name.plural}) >= settings.familiar_uses
    }
    return extra, replace(features, load=lambda some: list(map(load_one, some))), familiar


def as_the_subject(name: Name, captions: Sequence[str]) -> tuple[str, ...]:
    """The captions that open with this countable thing, hidden. A name that is asked for will be
    the picture's subject too, and its sentence must fit any other: "a piece of" would not, and
    "a #name bear" would give "an otter bear"."""
    hidden = map(name.hide, captions) if name.article and name.kind != "role" else ()
    return tuple(caption for caption in hidden if _SUBJECT.match(caption))
