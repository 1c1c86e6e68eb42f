"""The built book in a real browser. `scripts/book.py --no-run` builds enough for these tests."""

import functools
import io
import json
import re
from pathlib import Path
from urllib.parse import unquote, urlsplit

import numpy as np
import pytest
import torch
from browsing import WIDTHS, open_page, require, serving
from chapters import plain_code
from PIL import Image
from playwright.sync_api import expect

from capnb.book import display, explorers
from capnb.book.charts import FONT_SIZE
from capnb.data.words import split_words
from capnb.metrics import Rarity, earnings

pytest_plugins = ["browsing"]
ROOT = Path(__file__).parents[1]
HTML = ROOT / "_build" / "html"
PAGES = sorted(f"{path.stem}.html" for path in ROOT.glob("book/*.ipynb"))
PAGES += sorted(f"reference/{path.stem}.html" for path in ROOT.glob("book/reference/*.md"))


@pytest.fixture(scope="module")
def site():
    require(HTML.is_dir(), "the built book: run `make book`")
    with serving(HTML) as address:
        yield address


@pytest.fixture(scope="module")
def tab(browser):
    """One tab serves every test, since a new one costs as much as a page."""
    return open_page(browser, WIDTHS["desktop"])


@pytest.fixture
def page(tab):
    tab.goto("about:blank")
    tab.set_viewport_size({"width": WIDTHS["desktop"], "height": 800})
    tab.emulate_media(color_scheme="light")
    tab.trouble.clear()
    yield tab
    assert tab.trouble == []


@pytest.fixture
def visit(page, site):
    """Opens the page whose file's name ends with these words, and waits until it is laid out."""

    def go(title):
        (name,) = (name for name in PAGES if name.endswith(f"{title}.html"))
        page.goto(f"{site}/book/{name}")
        # Equations, the captioner and fonts arrive after the load event, and move what is below
        # them. A test that had already measured a position would then look in the wrong place.
        expect(page.locator("article .math:not(:has(mjx-container))")).to_have_count(0)
        expect(page.locator(".capnb-captioner:not([data-state])")).to_have_count(0)
        page.evaluate("async () => { await document.fonts.ready; fit(); }")

    return go


@pytest.fixture
def show_here(page, monkeypatch):
    """An explorer that the test makes appears in the page."""

    def send(output, raw):
        page.set_content(output["text/html"])

    monkeypatch.setattr(explorers, "show_html", functools.partial(display.show_html, send=send))


@functools.cache
def text_of(path):
    return path.read_text(encoding="utf-8")


CUT_OFF = """() => [
    ...[...document.querySelectorAll(".prev-next-area a, html")]
        .filter((block) => block.scrollWidth > block.clientWidth + 1),
    ...[...document.querySelectorAll("article div.math")]
        .filter((block) => block.querySelector("mjx-math").offsetWidth > block.clientWidth + 1),
    ...[...document.querySelectorAll("article table")]
        .filter((table) => table.scrollWidth > table.parentElement.clientWidth + 1),
    ...[...document.querySelectorAll(".cell_input pre")]
        .filter((code) => innerWidth > 1000 && code.scrollWidth > code.clientWidth + 1),
].map((node) => node.tagName + " " + node.textContent.slice(0, 60))"""
# A figure's width attribute is 105 pixels for each inch that it was drawn at.
PIXELS_TO_THE_POINT = "all => all.map(f => f.clientWidth / f.getAttribute('width') * 105 / 72)"
# For each kind of explorer: a control, a key to press on it, and what must then change.
KEYS = {
    "gallery": (".cx-tiles button:last-child", "Enter", ".cx-panel"),
    "attention": (".cx-chips button:last-child", "Enter", ".cx-veil"),
    "beam": ("input", "ArrowLeft", "svg"),
    "teacher": ("input", "Home", "svg"),
    "rewards": ("select[aria-label=Baseline]", "End", ".cx-status"),
    "cider": ("select[aria-label='Phrase length']", "ArrowDown", ".cx-chips"),
    "typed": ("input", "x", ".cx-panel + .cx-panel"),
    "search": ("input", "Home", ".cx-heat"),
    "lookup": ("select[aria-label='Cells scored']", "Home", ".cx-status"),
}


def assert_explorers_answer_the_keyboard(page):
    url = page.url
    for explorer in page.locator(".cx-live").all():
        control, key, drawing = KEYS[explorer.get_attribute("data-kind")]
        before = explorer.locator(drawing).first.inner_html()
        explorer.locator(control).first.press(key)
        assert explorer.locator(drawing).first.inner_html() != before
        assert not re.findall("NaN|undefined", explorer.inner_text())
    assert page.url == url  # an arrow key did not turn the page


@pytest.mark.parametrize("name", PAGES)
def test_a_page_is_whole_at_both_widths(page, site, visit, name):
    visit(name.removesuffix(".html"))
    for width in sorted(WIDTHS.values(), reverse=True):
        page.set_viewport_size({"width": width, "height": 800})
        page.evaluate("async () => { await document.fonts.ready; fit(); }")
        assert page.evaluate(CUT_OFF) == []
        for scale in page.eval_on_selector_all(".capnb-figure", PIXELS_TO_THE_POINT):
            assert FONT_SIZE * scale >= 11
    broken = "mjx-merror, .capnb-explorer:not(.cx-live), article img:not([alt])"
    assert page.locator(f'{broken}, article img[alt*="_images/"]').count() == 0
    clutter = r"Profile quick on|Run just now\.|find_spec|book\.check_answer\(|this cell again"
    assert not re.findall(clutter, page.locator("article").inner_text())
    for link in set(page.eval_on_selector_all("[href]", "all => all.map(a => a.href)")):
        if isinstance(link, str) and link.startswith(site):
            path, anchor = map(unquote, urlsplit(link)[2::2])
            target = HTML / path[1:]
            assert target.is_file() and (not anchor or f'id="{anchor}"' in text_of(target)), link
    assert_explorers_answer_the_keyboard(page)


def test_welcome_opens_with_the_books_name_and_its_commands_can_be_copied(page, visit):
    visit("welcome")
    expect(page.locator("article h1")).to_contain_text("capnb")
    expect(page.locator(".capnb-captioner")).to_be_in_viewport()
    expect(page.locator(".capnb-legend").first).to_contain_text("Run just now (quick profile).")
    commands = page.locator("#install-and-run .highlight", has_text="pip install")
    button, first_word = (commands.locator(p).first.bounding_box() for p in (".copybtn", "pre"))
    padding = commands.locator("pre").evaluate("p => parseFloat(getComputedStyle(p).paddingTop)")
    assert button["y"] + button["height"] <= first_word["y"] + padding + 1


def test_a_phone_has_both_drawers_and_a_search_button(page, visit):
    page.set_viewport_size({"width": WIDTHS["phone"], "height": 800})
    visit("caption-a-photo")
    expect(page.locator("article h1")).to_contain_text("1. Caption a photo")
    page.locator("button.secondary-toggle:visible").first.click()
    page.locator(".page-toc a[href='#summary']").click()
    expect(page.locator("dialog[open]")).to_have_count(0)
    expect(page.locator("#summary h2")).to_be_in_viewport()
    page.locator("button.primary-toggle:visible").first.click()
    expect(page.locator("dialog[open]").get_by_role("link", name="Beam search")).to_be_visible()


def test_on_a_phone_an_option_stays_on_one_line_and_a_number_keeps_its_label(page, visit):
    page.set_viewport_size({"width": WIDTHS["phone"], "height": 800})
    visit("command-line")
    split = "all => all.filter(code => code.getClientRects().length > 1).map(c => c.textContent)"
    assert page.eval_on_selector_all("article p code .pre:not(td *)", split) == []
    visit("beam-search")
    first_cell = page.locator("table.capnb-wide td").first
    assert "beams" in first_cell.evaluate("cell => getComputedStyle(cell, '::before').content")


def test_search_finds_a_title_first_and_a_word_in_its_passage(page, site, visit):
    visit("welcome")
    page.locator(".article-header-buttons .search-button").click()
    page.keyboard.type("beam search\n")
    expect(page.locator("ul.search li a").first).to_have_text(re.compile(r"^[\d. ]*Beam search$"))
    expect(page.locator("ul.search li").first.locator(".context")).to_be_visible()
    assert not urlsplit(page.locator("ul.search li a").first.get_attribute("href")).fragment
    page.goto(f"{site}/search.html?q=logits+softmax")
    expect(page.locator(".search-summary")).to_contain_text("Search finished")
    expect(page.locator("ul.search li:not(:has(.context, span))")).to_have_count(0)
    assert not re.findall(r"\\[(\[a-z]", page.locator("ul.search").inner_text())  # no TeX
    page.locator("ul.search li", has_text="Caption a photo in one").first.locator("a").click()
    expect(page.locator("article p", has_text="These raw scores")).to_be_in_viewport()


def test_a_solution_unfolds_and_a_bold_term_leads_to_the_glossary_and_back(page, visit):
    visit("caption-a-photo")
    solution = page.locator(".tag_solution").first
    expect(solution.locator("pre").first).to_be_hidden()
    solution.get_by_text("Show the solution").click()
    expect(solution.locator("pre").first).to_be_visible()
    page.get_by_role("link", name="hallucination", exact=True).click()
    expect(row := page.locator("tr:has(:target)")).to_be_in_viewport()
    row.locator("a").click()
    expect(page.get_by_role("heading", name="Outside its world")).to_be_in_viewport()


def pixels_of(node):
    return np.asarray(Image.open(io.BytesIO(node.screenshot())).convert("RGB"), dtype=int)


def test_in_the_dark_a_figure_is_dark_but_its_photographs_are_not_inverted(page, visit):
    visit("caption-a-photo")
    diagram, photographs = page.locator(".capnb-plate").all()
    light = pixels_of(photographs)
    page.emulate_media(color_scheme="dark")
    expect(page.locator("html")).to_have_attribute("data-theme", "dark")
    assert np.median(pixels_of(diagram)) < 50
    dark = pixels_of(photographs)
    assert dark[1, 1].max() < 50 and (abs(dark - light).max(axis=-1) < 8).mean() > 0.3


@pytest.mark.parametrize("colour", ["#F0E442", "white", "blue"])
def test_attention_shows_at_its_row_and_column_on_any_colour(page, show_here, colour):
    image = display.data_uri(Image.new("RGB", (280, 280), colour), 280)
    weights = np.eye(16)[1 * 4 + 3].tolist()
    picture = {"image": image, "words": ["a", "<end>"], "attention": [[[weights]]] * 2}
    explorers._show("attention", [picture], "", "")
    middles = pixels_of(page.locator(".cx-picture"))[35::70, 35::70].sum(axis=-1).ravel()
    assert 0.4 < np.delete(middles, 7).max() / middles[7] < 0.5


def test_the_beam_tree_counts_what_it_crosses_out_and_takes_the_readers_photograph(page, show_here):
    steps = [[("a", 0), ("two", 0)], [("dog", 0), ("cats", 1)], [("<end>", 1), ("sit", 1)]]
    steps = [[{"word": w, "parent": p, "score": -1} for w, p in step] for step in steps]
    greedy = {"words": ["a", "dog", "<end>"], "score": -2}
    data = {"image": "", "searches": {2: steps}, "first": 2, "greedy": greedy}
    explorers._show("beam", data, "", "")
    expect(page.locator(".cx-pruned")).to_have_text(["a", "dog"])
    expect(page.locator(".cx-live")).to_contain_text("2 pruned so far (crossed out), 1 ended")
    expect(page.locator(".cx-greedy")).to_have_text(["a", "dog"])
    detail = json.dumps(data).replace("cats", "telecommunications")
    page.evaluate(f"document.dispatchEvent(new CustomEvent('capnb-beams', {{detail: {detail}}}))")
    expect(page.locator(".cx-live ol")).to_contain_text("two telecommunications sit")
    box, word = page.locator("g", has_text="telecommunications").locator("rect, text").all()
    assert word.bounding_box()["width"] < box.bounding_box()["width"]


def test_the_pages_searches_by_look_up_agree_with_the_chapters(page, show_here):
    chapter, generator = plain_code(11), torch.Generator().manual_seed(0)
    torch.manual_seed(0)
    # Each choice of a cell adds its own amount, so that a search has something to learn.
    effects = [torch.randn(n, generator=generator) for n in chapter.OPTIONS]
    gains = torch.cartesian_prod(*effects).sum(dim=1)
    reward = {"tables": gains.view(1, 1, -1), "noise": 3}
    found = [{"budget": budget} for budget in (16, 64, 256)]
    explorers.lookup({"unused": reward, "noisy": reward}, gains, found, "")
    in_page = page.locator(".cx-bar span:last-child:not(.cx-fill)").all_inner_texts()
    searches = chapter.random_search, chapter.evolution, chapter.reinforce_search
    for search, shown in zip(searches, in_page, strict=True):
        cells = search(chapter.look_up_reward(**reward), 256)
        expected = gains[chapter.numbers_of(cells)].mean().item()
        assert float(shown.replace("−", "-")) == pytest.approx(expected, abs=0.45)


TYPED = [
    "A man's brown dog isn’t wet!", "dog dog dog runs", "a wet t-shirt (blue) & a dog", "", "<b>",
    "the U.S. dog cannot run... at 10:30", "St. Louis dog.runs “wet” — 2.5-inch, 1,000 dogs?!",
    "five o'clock rock 'n' roll #dog $5 50% and/or café", "constructor of dogs' 80's",
]  # fmt: skip


def test_a_typed_caption_gets_the_packages_score_without_a_kernel(page, show_here):
    images = [TYPED, ["a cat runs"], ["a t-shirt"]]
    explorers.score_your_own("a dog", images, "")
    words = [[split_words(caption) for caption in image] for image in images]
    for typed in TYPED:
        page.get_by_label("Your caption").fill(typed)
        score = 100 * sum(earnings(split_words(typed), words[0], Rarity(words)).values())
        assert page.locator(".cx-status").inner_text().startswith(f"CIDEr {score:.1f}."), typed


def test_without_scripts_an_explorer_is_a_table(browser, site):
    page = browser.new_page(java_script_enabled=False)
    page.goto(f"{site}/book/{next(name for name in PAGES if 'beam-search' in name)}")
    expect(page.locator(".capnb-explorer table").first).to_contain_text("best caption")
    page.close()


def test_a_caption_with_markup_shows_as_text(page, show_here):
    caption = 'a </script><b>dog</b> & "cat"'
    row = {"step": 1, "online": 1, "target": 2}
    row |= {"online_captions": [caption], "target_captions": [caption]}
    for show in (
        lambda: explorers.teacher([row], [Image.new("RGB", (8, 8))], caption),
        lambda: explorers.cider([caption], [caption], Rarity([[["dog"]], [["cat"]]]), caption),
    ):
        show()
        expect(page.locator(".cx-live")).to_contain_text(caption)
        expect(page.locator(".capnb-legend")).to_contain_text(caption)
        assert page.locator("b", has_text="dog").count() == 0
