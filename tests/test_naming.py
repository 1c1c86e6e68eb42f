"""Naming what the training captions never did."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import capnb
from capnb import CapnbError, Example
from capnb.book import photos
from capnb.features import Features
from capnb.features.names import PEOPLE, Name, shipped_names, teach_placeholders
from capnb.settings import NamingSettings

NAMES = shipped_names()
NUMBER = {name.singular: i for i, name in enumerate(NAMES.names)}


def named(word):
    return NAMES.names[NUMBER[word]]


@pytest.fixture(scope="module")
def captioner():
    return capnb.load_captioner()


@pytest.fixture(scope="module")
def seen(captioner):
    """The default model's features of three photographs."""
    chosen = {name: photos()[name] for name in ("astronaut", "cat", "rocket")}
    return dict(zip(chosen, captioner.backbone(list(chosen.values())), strict=True))


def picture_of(word):
    """Features whose summary is as like the word as a good photograph's is."""
    return np.tile(0.5 * NAMES.embeddings[NUMBER[word]], (4, 2)).astype(np.float16)


@pytest.mark.parametrize(
    ("word", "written", "sentence"),
    [
        ("otter", "a #name in the water", "an otter in the water"),
        ("otter", "a brown #name on a rock", "a brown otter on a rock"),
        ("hourglass", "a #name on a table", "an hourglass on a table"),
        ("unicycle", "a man riding a #name", "a man riding a unicycle"),
        ("wolf", "two #names in the snow", "two wolves in the snow"),
        ("guacamole", "a bowl of #name", "a bowl of guacamole"),
        ("guacamole", "a #name on a plate", "guacamole on a plate"),
        ("binoculars", "a man holding a black #name", "a man holding black binoculars"),
        ("astronaut", "a woman next to a man", "an astronaut next to a man"),
        ("otter", "a woman next to a #name", "a woman next to an otter"),
        ("prawn", "a plate of #name", "a plate of prawns"),
        ("espresso", "a cup of #name", "a cup of espresso"),
        ("sewing machine", "an old #name", "an old sewing machine"),
    ],
)
def test_a_name_is_filled_in_with_its_article_and_number(word, written, sentence):
    assert " ".join(filter(None, named(word).fill(written.split()))) == sentence


@pytest.mark.parametrize(
    ("written", "sentence"),
    [
        ("a #name in front of a giraffe in a field", "an otter in a field"),
        ("a #name is sitting on top of a bed", "an otter"),
        ("a #name next to a black and white giraffe", "an otter"),
        ("a bed with a #name on a rock", "a bed with an otter on a rock"),
        ("a giraffe on a bed", "a giraffe on a bed"),
    ],
)
def test_a_phrase_after_the_name_goes_if_siglip_does_not_see_its_noun(written, sentence):
    otter = replace(named("otter"), unseen=frozenset({"giraffe", "bed"}))
    assert " ".join(filter(None, otter.fill(written.split()))) == sentence


def test_siglip_sees_the_subject_and_not_what_the_model_would_guess(seen):
    unseen = NAMES.in_picture(seen["astronaut"], NUMBER["astronaut"]).unseen
    assert {"motorcycle", "motorcycles"} <= unseen and "astronaut" not in unseen


def test_only_the_whole_noun_is_hidden():
    hidden = Name("apple", "apples", "an").hide("An apple, two apples and a pineapple apple-pie")
    assert hidden == "a #name, two #names and a pineapple apple-pie"


def test_the_only_names_for_people_are_plainly_visible_roles():
    roles = {name.singular for name in NAMES.names if name.kind == "role"}
    assert roles == set(
        "astronaut ballerina beekeeper bride cameraman chef clown cowboy cyclist diver drummer "
        "firefighter fisherman golfer guitarist gymnast jockey juggler lifeguard photographer "
        "pianist referee skydiver violinist".split()
    )
    never = (
        "afghan african american arab asian brit chinese indian mexican swede moor "
        "buddhist catholic christian hindu jew monk muslim nun "
        "albino amputee anorexic cripple dwarf midget patient "
        "ape bitch blackface cracker gypsy harem brothel prisoner redhead savage tramp"
    )
    assert not NUMBER.keys() & set(never.split())
    assert not NUMBER.keys() & PEOPLE


def test_a_new_name_is_asked_for_only_when_the_new_ones_are_probable():
    features = [picture_of("otter"), picture_of("dog"), np.zeros((4, 1536), np.float16)]
    familiar = {word for word in NUMBER if word < "n"}
    best, novelty = NAMES.best_new(features, familiar)
    assert best[0] == NUMBER["otter"] and (novelty > 0.85).tolist() == [True, False, False]


def test_training_hides_a_name_only_where_it_asks_for_it():
    captions = "An otter swims.", "A pond in the park with an otter.", "An otter pup."
    examples = [Example(str(i), None, captions, "train") for i in range(3)]
    plain = Features(examples, lambda some: [picture_of("otter") for _ in some], {})
    extra, features, familiar = teach_placeholders(
        examples, plain, NamingSettings(examples_per_name=2)
    )
    assert [example.captions for example in extra] == [("a #name swims.",)] * 2
    unasked, asked = features.load([examples[0], extra[0]])
    assert (unasked == picture_of("otter")).all() and familiar == {"otter"}
    request = np.concatenate([np.zeros(768), NAMES.embeddings[NUMBER["otter"]]])
    assert np.allclose(asked - unasked, request, atol=1e-3)


def test_the_default_model_names_a_rocket_by_every_method(captioner, seen):
    rocket = [photos()["rocket"]]
    assert "rocket" not in captioner.familiar
    texts = [
        *captioner.caption(rocket),
        *(found.text for found in captioner.candidates(rocket, 3)[0]),
        *captioner.sample(rocket, 3, temperature=0.3, seed=0)[0],
    ]
    assert len(set(texts[1:4])) == 3, "the candidates stay apart"
    assert all("rocket" in text and "#" not in text for text in texts)
    figure = captioner.explain(np.zeros((8, 8, 3), np.uint8), seen["rocket"])
    assert "rocket" in [axes.get_title() for axes in figure.axes]


def test_an_animals_name_never_takes_a_persons_place(captioner, seen, monkeypatch):
    monkeypatch.setattr(type(NAMES), "best_new", lambda *_: ([NUMBER["gorilla"]], np.ones(1)))
    assert PEOPLE & set(captioner.caption_features([seen["astronaut"]])[0].split())
    assert "gorilla" in captioner.caption_features([seen["cat"]])[0]


def test_a_readers_own_name_is_used(seen, monkeypatch):
    # The text tower is slow, so the name's embedding is that of the picture itself.
    summary = seen["cat"][:1, 768:].astype(np.float32)
    like_a_text = 0.1 * summary + NAMES.embeddings[NUMBER["cat"]]
    monkeypatch.setattr("capnb.features.names.embed", lambda *_: like_a_text)
    own = capnb.load_captioner(names=["ocicat"])
    assert "ocicat" in own.caption_features([seen["cat"]])[0]
    assert own.names.names[-1] == Name("ocicat", "ocicats", "an")


def test_the_shipped_embeddings_are_siglips(real_data):
    from capnb.features.names import embed

    fresh = embed(["otter", "sewing machine"], torch.device("cpu"))
    shipped = NAMES.embeddings[[NUMBER["otter"], NUMBER["sewing machine"]]]
    assert ((fresh * shipped).sum(axis=1) > 0.998).all()


@pytest.mark.parametrize(
    ("model", "names", "message"),
    [("camel-flickr8k", ["quokka"], "not trained to take"), (None, "quokka", "a list of nouns")],
)
def test_names_that_cannot_be_used_are_refused(model, names, message):
    with pytest.raises(CapnbError, match=message):
        capnb.load_captioner(model, names=names)


def test_a_familiar_name_that_a_reader_adds_is_new_however_it_is_spaced(monkeypatch):
    monkeypatch.setattr("capnb.features.names.embed", lambda *_: NAMES.embeddings[:1])
    assert "cat" in capnb.load_captioner().familiar
    assert "cat" not in capnb.load_captioner(names=[" cat "]).familiar
