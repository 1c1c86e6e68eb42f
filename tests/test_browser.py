"""The built book and a running JupyterLab, in a real browser that can reach only our own server."""

import functools
import os
import secrets
import shutil
import socket
import subprocess
import sys
import threading
import time
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

import nbformat
import pytest
import skimage.data
from playwright.sync_api import expect, sync_playwright

import capnb
from capnb.book import explorers
from capnb.metrics.cider_plain import Rarity

ROOT = Path(__file__).parents[1]
HTML = ROOT / "_build" / "html"
PAGES = sorted(
    p.relative_to(ROOT).with_suffix(".html").as_posix()
    for p in (ROOT / "book").rglob("*")
    if p.suffix in (".ipynb", ".md") and ".ipynb_checkpoints" not in p.parts
)


def require(there, what):
    if not there:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {what}")
    return there


@pytest.fixture(scope="module")
def browser():
    names = (os.environ.get("CAPNB_BROWSER", ""), "chromium", "chromium-browser", "google-chrome")
    path = require(next(filter(None, map(shutil.which, names)), None), "Chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=["--disable-quic"])


class Quiet(SimpleHTTPRequestHandler):
    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def site():
    require(HTML.is_dir(), "the built book: run `make book`")
    with ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(Quiet, directory=HTML)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.fixture
def page(browser):
    page = browser.new_page(viewport={"width": 390, "height": 800})
    page.trouble = []

    def block(route):
        page.trouble.append(f"outside request: {route.request.url}")
        route.abort()

    page.route(lambda url: urlsplit(url).hostname != "127.0.0.1", block)
    page.on("pageerror", lambda error: page.trouble.append(str(error)))
    page.on("response", lambda r: r.status < 400 or page.trouble.append(f"{r.status} {r.url}"))
    yield page
    page.close()


def our_trouble(page):
    return [
        line for line in page.trouble if "THEBE_JS_URL" not in line
    ]  # the theme's, and harmless


@functools.cache
def text_of(path):
    return path.read_text(encoding="utf-8")


@pytest.mark.parametrize("name", PAGES)
def test_a_page_is_whole_on_a_phone(page, site, name):
    page.goto(f"{site}/{name}")
    expect(page.locator("article .math:not(:has(mjx-container))")).to_have_count(0, timeout=30_000)
    assert (
        page.locator("mjx-merror, .capnb-explorer:not(.cx-live), article img:not([alt])").count()
        == 0
    )
    assert page.locator('article img[alt*="_images/"]').count() == 0  # what Sphinx puts for no text
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
    assert our_trouble(page) == []
    for link in set(page.eval_on_selector_all("a[href]", "links => links.map(a => a.href)")):
        if link.startswith(site):
            target, anchor = (
                HTML / unquote(urlsplit(link).path[1:]),
                unquote(urlsplit(link).fragment),
            )
            assert target.is_file() and (not anchor or f'id="{anchor}"' in text_of(target)), link


def test_maths_is_typeset_and_the_phone_menu_opens(page, site):
    page.goto(f"{site}/book/05-transformer.html")
    expect(page.locator("div.math mjx-container").first).to_be_visible(timeout=30_000)
    page.locator("button.primary-toggle:visible").first.click()
    expect(page.get_by_role("link", name="Beam search", exact=True).first).to_be_in_viewport()


@pytest.mark.parametrize(
    ("chapter", "kind", "control", "key", "drawing"),
    [
        ("05-transformer", "attention", ".cx-chips button", "Enter", ".cx-veil"),
        (
            "05-transformer",
            "attention",
            "select[aria-label='Decoder layer']",
            "ArrowDown",
            ".cx-veil",
        ),
        ("06-beam-search", "beam", "input", "ArrowLeft", "svg"),
        ("06-beam-search", "beam", "select", "ArrowUp", "svg"),
        ("07-mean-teacher", "teacher", "input", "Home", ".cx-card"),
        ("08-self-critical-training", "rewards", "select[aria-label=Baseline]", "End", ".cx-beam"),
        ("04-scoring", "cider", "select[aria-label='Phrase length']", "ArrowDown", "ol"),
        ("10-search", "search", "input", "Home", ".cx-heat"),
        ("10-search", "search", "button", "Enter", ".cx-heat"),
    ],
)
def test_an_explorer_answers_the_keyboard(page, site, chapter, kind, control, key, drawing):
    page.goto(url := f"{site}/book/{chapter}.html")
    explorer = page.locator(f".cx-live[data-kind={kind}]").first
    before = explorer.locator(drawing).first.inner_html()
    explorer.locator(control).first.press(key)
    assert explorer.locator(drawing).first.inner_html() != before
    assert "NaN" not in explorer.inner_html() and "undefined" not in explorer.inner_html()
    page.wait_for_timeout(200)
    assert page.url == url and our_trouble(page) == []


def test_without_scripts_an_explorer_is_a_table(browser, site):
    page = browser.new_page(java_script_enabled=False)
    page.goto(f"{site}/book/06-beam-search.html")
    expect(page.locator(".capnb-explorer table")).to_contain_text("best caption")


def test_a_caption_with_markup_shows_as_text(page, monkeypatch):
    caption, shown = 'a </script><b>dog</b> & "cat"', []
    monkeypatch.setattr(explorers, "show_html", lambda html, _: shown.append(html))
    row = {
        "step": 1,
        "online": 1,
        "target": 2,
        "online_captions": [caption],
        "target_captions": [caption],
    }
    explorers.teacher([row], [skimage.data.camera()], caption)
    explorers.cider([caption], [caption], Rarity([[["dog"]], [["cat"]]]), caption)
    for html in shown:
        page.set_content(html)
        expect(page.locator(".cx-live")).to_contain_text(caption)
        expect(page.locator(".capnb-legend")).to_contain_text(caption)
        assert page.locator("b", has_text="dog").count() == 0
    assert page.trouble == []


@pytest.fixture
def jupyter(tmp_path):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port, token = free.getsockname()[1], secrets.token_hex()
    shutil.copy(ROOT / "book" / "01-caption-a-photo.ipynb", chapter := tmp_path / "chapter.ipynb")
    notebook = nbformat.read(chapter, 4)
    last = next(i for i, cell in enumerate(notebook.cells) if "caption_demo" in cell.source)
    code = [cell.source for cell in notebook.cells[: last + 1] if cell.cell_type == "code"]
    explorer = "from capnb.book import explorers\nexplorers.beam_tree(captioner, photos['cat'], '')"
    notebook.cells = [nbformat.v4.new_code_cell("\n".join([*code[:-1], explorer, code[-1]]))]
    nbformat.write(notebook, chapter)
    flags = {
        "ip": "127.0.0.1",
        "port": port,
        "IdentityProvider.token": token,
        "ServerApp.root_dir": tmp_path,
        "LabApp.expose_app_in_browser": True,
        "LabApp.news_url": None,
        "LabApp.extension_manager": "readonly",
        "LabApp.check_for_updates_class": "jupyterlab.NeverCheckForUpdate",
    }
    command = [sys.executable, "-m", "jupyterlab", "--no-browser", "--allow-root"]
    own = {name: str(tmp_path / name) for name in ("JUPYTER_CONFIG_DIR", "JUPYTER_RUNTIME_DIR")}
    own["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    with subprocess.Popen(
        [*command, *(f"--{k}={v}" for k, v in flags.items())], env=os.environ | own
    ) as server:
        for _ in range(600):
            with socket.socket() as probe:
                if probe.connect_ex(("127.0.0.1", port)) == 0 or server.poll() is not None:
                    break
            time.sleep(0.1)
        yield f"http://127.0.0.1:{port}/lab/tree/chapter.ipynb?token={token}"
        server.terminate()


def test_a_photo_is_uploaded_in_jupyterlab(page, jupyter, tmp_path):
    photo = Path(skimage.data.__file__).parent / "motorcycle_left.png"
    (expected,) = capnb.load_captioner().caption([photo], beam_size=3)
    (tmp_path / "notes.jpg").write_text("not a picture")
    page.set_viewport_size({"width": 1280, "height": 3000})
    page.set_default_timeout(120_000)
    page.goto(jupyter)
    page.wait_for_function(
        "window.jupyterapp?.shell.currentWidget?.sessionContext?.session?.kernel?.status === 'idle'"
    )
    page.evaluate("() => { jupyterapp.commands.execute('notebook:run-all-cells'); }")
    for file, answer in {tmp_path / "notes.jpg": "not an image", photo: expected}.items():
        with page.expect_file_chooser() as chooser:
            page.get_by_role("button", name="Upload a photo").click()
        chooser.value.set_files(file)
        expect(page.locator(".widget-html-content")).to_contain_text(answer, timeout=60_000)
    page.locator(".cx-live input").press("Home")
    expect(page.locator(".cx-live .cx-status")).to_contain_text("Step 1:")
