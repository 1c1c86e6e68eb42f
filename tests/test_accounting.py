"""A reader takes what a file declares, and names whatever else could be captions or a split."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.feather
import pyarrow.parquet
import pytest
from data_files import by_file, load, table, workbook, write

import capnb
from capnb import CapnbError
from capnb.cli import main
from capnb.data import archives

TRUTH = {
    "1.png": ["An owl sits on a post"],
    "2.png": ["A van waits in the snow"],
    "3.png": ["Two mugs stand by the sink"],
    "4.png": ["A boy rows across a lake"],
}
PAIRS = [(name, some[0]) for name, some in TRUTH.items()]
PICTURES = {name: name for name in TRUTH}
ROWS = [{"image": name, "text": text} for name, text in PAIRS]


def parquet(folder, rows, schema=None):
    content = pyarrow.Table.from_pylist(rows, schema)
    pyarrow.parquet.write_table(content, folder / "data.parquet", compression="zstd")
    return folder


@pytest.mark.parametrize("other", ["negative_caption", "caption_fr", "answer"])
def test_a_standard_name_wins_and_the_other_text_is_named(tmp_path, other):
    rows = [row | {other: f"It is not so that {row['text']}"} for row in ROWS]
    dataset = load(write(tmp_path, PICTURES | {"c.json": json.dumps(rows)}))
    assert by_file(dataset) == TRUTH
    assert dataset.problems == {"fields not used": [f"'{other}' in c.json"]}


def test_a_binary_column_does_not_replace_the_named_files(tmp_path):
    rows = [{"file_name": name, "text": text, "mask": b"a mask"} for name, text in PAIRS]
    dataset = load(parquet(write(tmp_path, PICTURES), rows))
    assert [example.image for example in dataset.examples] == [tmp_path / name for name in TRUTH]
    assert dataset.problems == {"fields not used": ["'mask' in data.parquet"]}
    with pytest.raises(CapnbError, match="'mask' holds bytes"):
        load(tmp_path, caption_column="mask")


def test_columns_without_a_header_are_named_and_can_be_chosen(tmp_path):
    rows = [(name, text, f"{text} today") for name, text in PAIRS]
    write(tmp_path, {"c.csv": table(("image", "captions", ""), *rows)})
    with pytest.raises(CapnbError, match="'captions' and 'column 3' .*--caption-column"):
        load(tmp_path)
    found = load(tmp_path, caption_column="captions,column 3").references()
    assert found == {name: list(texts) for name, *texts in rows}


SPLITS = ["train", "train", "val", "test"]


def test_split_wins_over_another_field_of_splits(tmp_path):
    rows = [row | {"subset": "train", "split": s} for row, s in zip(ROWS, SPLITS, strict=True)]
    dataset = load(write(tmp_path, PICTURES | {"c.json": json.dumps(rows)}))
    assert [example.split for example in dataset.examples] == SPLITS
    assert dataset.problems == {"fields not used": ["'subset' in c.json"]}
    with pytest.raises(CapnbError, match="'subset' and 'fold' could each give the splits"):
        load(write(tmp_path, {"c.json": json.dumps(rows).replace('"split"', '"fold"')}))


def test_a_coco_file_may_give_its_images_splits(tmp_path):
    images = [{"id": i, "file_name": name, "split": SPLITS[i]} for i, name in enumerate(TRUTH)]
    notes = [{"image_id": i, "caption": text} for i, (_, text) in enumerate(PAIRS)]
    content = {"images": images, "annotations": notes, "folds": {"a": [0, 1]}}
    dataset = load(write(tmp_path, PICTURES | {"c.json": json.dumps(content)}))
    assert [example.split for example in dataset.examples] == SPLITS
    assert dataset.problems == {"fields not used": ["'folds' in c.json"]}


@pytest.mark.parametrize("name", ["validation.txt", "Valid.TXT"])
@pytest.mark.parametrize("given", ["", "captions.csv"])
def test_lists_beside_a_table_are_used_or_named(tmp_path, name, given):
    lists = {"train.txt": "1.png\n2.png", name: "3.png", "test.txt": "4.png", "splits.json": "{}"}
    dataset = load(write(tmp_path, PICTURES | lists | {"captions.csv": table(*PAIRS)}) / given)
    assert [example.split for example in dataset.examples] == SPLITS
    assert dataset.problems == {"files not used": ["splits.json"]}


def test_a_second_source_of_captions_is_named(tmp_path):
    others = {"1.txt": "An owl", "more.tsv": "1.png\tAn owl", "README.txt": "Read me"}
    dataset = load(write(tmp_path, PICTURES | others | {"captions.csv": table(*PAIRS)}))
    assert dataset.problems == {"files not used": ["1.txt", "more.tsv"]}


@pytest.mark.parametrize("between", [" : ", ": ", " - ", " => "])
def test_a_sign_after_the_name_is_no_part_of_the_caption(tmp_path, between):
    text = "".join(f"{name}{between}{caption}\n" for name, caption in PAIRS)
    assert load(write(tmp_path, {"c.txt": text})).references() == TRUTH


@pytest.mark.parametrize(
    "files",
    [
        {"c.xlsx": workbook(a=[["id", "caption"], [10**15 + 1, "A dog"], [10**15 + 2, "A cat"]])},
        {"c.csv": "id,caption\n1.23457E+15,A dog\n1.23457E+15,A cat"},
    ],
    ids=["workbook", "saved as CSV"],
)
def test_ids_that_a_spreadsheet_rounds_are_refused(tmp_path, files):
    with pytest.raises(CapnbError, match="line 2: a spreadsheet rounds ids .*as text"):
        load(write(tmp_path, files))


def test_a_row_of_totals_is_no_picture(tmp_path):
    rows = [("image", "caption", "stars"), *((*pair, 1) for pair in PAIRS), ("Total", "", 4)]
    dataset = load(write(tmp_path, PICTURES | {"c.csv": table(*rows)}))
    assert len(dataset) == 4 and dataset.problems == {"lines that are not rows": ["c.csv line 6"]}


def test_a_parquet_map_has_a_field_for_each_key(tmp_path):
    texts = pyarrow.map_(pyarrow.string(), pyarrow.string())
    schema = pyarrow.schema({"image": pyarrow.string(), "caption": texts})
    rows = [{"image": name, "caption": {"en": text, "fr": "Une photo"}} for name, text in PAIRS]
    with pytest.raises(CapnbError, match="'caption.en' and 'caption.fr'"):
        load(parquet(tmp_path, rows, schema))
    assert load(tmp_path, caption_column="en").references() == TRUTH


@pytest.mark.parametrize("name", ["c.feather", "c.arrow"])
def test_feather_is_read(tmp_path, name):
    pyarrow.feather.write_feather(pyarrow.Table.from_pylist(ROWS), tmp_path / name)
    assert load(tmp_path).references() == load(tmp_path / name).references() == TRUTH


def test_parquet_has_the_archives_limit_and_writes_nothing_past_it(tmp_path, monkeypatch):
    monkeypatch.setenv("CAPNB_CACHE", str(cache := tmp_path / "cache"))
    monkeypatch.setattr(archives, "ALWAYS_ALLOWED_BYTES", 10**6)
    rows = [{"image": bytes([i]) * 50_000, "text": "A blank"} for i in range(40)]
    with pytest.raises(CapnbError, match="more than the limit"):
        load(parquet(tmp_path, rows))
    assert not cache.exists()


def cider(capsys, folder, results, references, *options):
    arguments = [str(folder / results), "--references", str(folder / references), *options]
    status = main(["score", *arguments, "--json", "--no-java"])
    printed = capsys.readouterr()
    return printed.err if status else json.loads(printed.out)["CIDEr"]


def marked(form):
    return json.dumps({name: form.format(text) for name, text in PAIRS})


def test_marks_in_square_brackets_are_dropped(tmp_path, capsys):
    write(tmp_path, {"r.json": marked("{}"), "c.json": marked("[start] {} [end]")})
    assert cider(capsys, tmp_path, "r.json", "c.json") == pytest.approx(1000)


@pytest.mark.parametrize("files", [("marked.json", "bare.json"), ("bare.json", "marked.json")])
def test_a_mark_of_ones_own_is_named_and_the_option_settles_it(tmp_path, capsys, files):
    write(tmp_path, {"bare.json": marked("{}"), "marked.json": marked("zzgo {} zzend")})
    assert "--marks zzgo,zzend" in cider(capsys, tmp_path, *files)
    assert cider(capsys, tmp_path, *files, "--marks", "zzgo,zzend") == pytest.approx(1000)
    assert cider(capsys, tmp_path, *files, "--marks", "") < 900


@pytest.mark.parametrize("form", ["{} .", "{} snow", "There {}"])
def test_an_ordinary_word_on_every_result_is_no_mark(tmp_path, capsys, form):
    write(tmp_path, {"r.json": marked(form), "c.json": marked("{}")})
    assert cider(capsys, tmp_path, "r.json", "c.json") > 500


def test_results_may_go_by_karpathys_imgid(tmp_path, capsys):
    images = [
        {"imgid": i, "filename": name, "sentences": [{"raw": text, "imgid": i}]}
        for i, (name, text) in enumerate(PAIRS)
    ]
    results = [{"image_id": i, "caption": PAIRS[i][1]} for i in (1, 2, 3)]
    files = {"r.json": json.dumps(results), "c.json": json.dumps({"images": images})}
    write(tmp_path, PICTURES | files)
    assert "--image-column" in cider(capsys, tmp_path, *files)
    assert cider(capsys, tmp_path, *files, "--image-column", "imgid") == pytest.approx(1000)
    assert cider(capsys, tmp_path, *files, "--image-column", "filename") < 100
    assert by_file(load(tmp_path / "c.json", image_column="imgid")) == TRUTH


def test_records_give_what_the_same_file_gives(tmp_path, monkeypatch):
    clean = load(write(tmp_path / "p", PICTURES | {"c.csv": table(*PAIRS)}))
    assert capnb.Dataset.from_records(iter(ROWS), images=tmp_path / "p").examples == clean.examples
    monkeypatch.chdir(tmp_path)
    rows = [
        {"image": Path("p", name), "captions": np.array(some), "split": float("nan")}
        for name, some in TRUTH.items()
    ]
    dataset = capnb.Dataset.from_records(rows)
    assert by_file(dataset) == TRUTH and not dataset.source
    assert [e.split for e in dataset.examples] == [e.split for e in clean.examples]


def test_records_keep_their_ids_and_splits(tmp_path):
    rows = [row | {"id": np.int64(i), "split": SPLITS[i]} for i, row in enumerate(ROWS)]
    dataset = capnb.Dataset.from_records(rows, images=write(tmp_path, PICTURES))
    assert [(e.id, e.split) for e in dataset.examples] == list(zip("0123", SPLITS, strict=True))


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([], "no rows"),
        (["image", "caption"], "must be a dict"),
        ([{"image": b"bytes", "caption": "A dog"}], "must be a dict of texts, paths"),
        ([{"image": object(), "caption": "A dog"}], "must be a dict of texts, paths"),
        ([{"image": "a.png", "caption": "A dog"}, {"caption": "A cat"}], "row 2: .*no image"),
    ],
)
def test_records_that_cannot_be_read_say_why(rows, message):
    with pytest.raises(CapnbError, match=message):
        capnb.Dataset.from_records(rows)


def test_reading_does_not_depend_on_the_installed_chardet(tmp_path):
    """Colab has chardet 5.2, whose `detect` takes none of the later options."""
    write(tmp_path, {"chardet.py": "def detect(content):\n    return {'encoding': 'cp1253'}"})
    write(tmp_path, {"c.csv": "image,caption\na.png,A café".encode("cp1252")})
    code = "import capnb; print(ascii(capnb.load_dataset('c.csv', warn=False).references()))"
    command = [sys.executable, "-c", code]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout.strip() == ascii({"a.png": ["A café"]})
