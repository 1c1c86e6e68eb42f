"""Text tables and workbooks as records, and the lists that their cells may hold."""

import ast
import contextlib
import csv
import json
import re
import warnings
from pathlib import Path
from typing import Any

from capnb.data.fields import (
    NAMES_A_TEXT,
    NAMES_AN_IMAGE,
    Reading,
    Record,
    has_letters,
    is_file_name,
    is_named,
    plain,
)
from capnb.data.splits import SPLIT_NAMES
from capnb.errors import CapnbError

TOP_LINES = 30  # a header, or the first row, must come within this many lines of text
_STRING = r"""("(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+')"""
_OPENING = re.compile(r"\s*([\[({]|(np\.)?(c|array|list)\()")

Rows = dict[int, list[str]]  # cells, by line number


def read_table(text: str, path: Path, reading: Reading) -> list[Record]:
    lines = dict(enumerate(text.split("\n"), start=1))
    top = [number for number, line in lines.items() if line.strip('\t|;, "')][:TOP_LINES]
    cut = {s: {n: _cells(lines[n][:100_000], s) for n in top} for s in "\t|;, "}
    if not (found := _table_start(cut, reading)):
        return []
    separator, first, names = found
    body = {number: line for number, line in lines.items() if number >= first}
    if not any(is_named(name, NAMES_AN_IMAGE) for name in names):
        for number in (n for n in top if n < first and separator in lines[n]):
            reading.report("lines taken as a title or header", f"{path.name} line {number}")
    rows = _rows(body, separator, path)
    spilled = set()
    for number, cells in rows.items():
        if any(cells[len(names) :]):  # `fields` accepts this only if the caption comes last
            rows[number] = [cell.strip() for cell in lines[number].split(separator, len(names) - 1)]
            if separator == "\t" or any(cell.startswith('"') for cell in rows[number]):
                raise CapnbError(f"{path}, line {number}: the row has more cells than columns.")
            spilled.add(f"line {number}")
        elif len(cells) == 2 and names[1:] == ["comment_number", "comment"]:
            cells[1:] = cells[1].split(maxsplit=1)  # one row of Kaggle's Flickr30k lacks a bar
    records = _records(rows, names, path, reading)
    return [
        r._replace(spilled=names[-1] or f"column {len(names)}") if r.place in spilled else r
        for r in records
    ]


def read_workbook(path: Path, reading: Reading) -> list[Record]:
    import python_calamine

    try:
        book = python_calamine.load_workbook(path)
        sheets = {name: book.get_sheet_by_name(name).to_python(False) for name in book.sheet_names}
    except python_calamine.CalamineError as error:
        raise CapnbError(f"Could not read {path}: {error}.") from None
    tables = {}
    for name, sheet in sheets.items():
        texts = (
            [f"{c:.15g}" if isinstance(c, float) else str(c).strip() for c in r] for r in sheet
        )
        rows = {number: cells for number, cells in enumerate(texts, start=1) if any(cells)}
        if found := _table_start({"": dict(list(rows.items())[:TOP_LINES])}, reading):
            body = {number: cells for number, cells in rows.items() if number >= found[1]}
            tables[name] = _records(body, found[2], path, reading)
    return joined(tables, path)


def joined(parts: dict[str, list[Record]], path: Path) -> list[Record]:
    """A file's sheets or lists make one data set only if each is named after a split."""
    splits = {name: {"split": [name]} for name in parts if name.lower() in SPLIT_NAMES}
    if len(used := [name for name in parts if parts[name]]) > 1 and set(used) - splits.keys():
        raise CapnbError(f"{path}: {' and '.join(map(repr, used))} each hold captions. Keep one.")
    return [Record(r.place, splits.get(name, {}) | r.fields) for name in used for r in parts[name]]


def _cells(line: str, separator: str) -> list[str]:
    if separator == " ":  # a name, a space, and the caption
        return line.split(maxsplit=1)
    return [c.strip() for c in next(csv.reader([line], delimiter=separator, skipinitialspace=True))]


def _table_start(cut: dict[str, Rows], reading: Reading) -> tuple[str, int, list[str]] | None:
    """The separator, the first row's line and the columns' names, from the top lines cut each way.

    A table starts at a header that names a picture and a text, or at a row with a file name.
    Failing both, it starts at a row with an id beside words. The line above a row is its header.
    """
    options = {plain(name) for name in (reading.image_column, reading.text_column) if name}
    lines = [{s: cut[s][n] for s in cut if len(cut[s][n]) > 1} for n in next(iter(cut.values()))]
    numbers = list(next(iter(cut.values())))

    def is_header(cells: list[str]) -> bool:
        roles = (NAMES_AN_IMAGE, NAMES_A_TEXT)
        known = all(any(is_named(cell, role) for cell in cells) for role in roles)
        is_chosen = bool(options & set(map(plain, cells)))
        return (known or is_chosen) and not any(map(is_file_name, cells))

    for is_name in (is_file_name, reading.names_a_picture):
        for i, ways in enumerate(lines):
            for separator, cells in ways.items():
                if separator != " " and is_header(cells):
                    return separator, numbers[i] + 1, cells
            # The true separator leaves the name alone in its cell, which is then the shortest.
            names = [
                (separator == " ", len(cell), separator)
                for separator, cells in ways.items()
                if any(has_letters(c) and not is_name(c) for c in cells) or is_name is is_file_name
                for cell in cells[: 1 if separator == " " else None]
                if is_name(cell)
            ]
            if names:
                separator = min(names)[2]
                row, above = ways[separator], lines[i - 1].get(separator, []) if i else []
                return separator, numbers[i], above if len(above) == len(row) else [""] * len(row)
    return None


def _rows(lines: dict[int, str], separator: str, path: Path) -> Rows:
    first, rows = min(lines, default=0), {}
    number, usual_limit = first, csv.field_size_limit(2**30)
    texts = (line.rstrip(" ") + "\n" for line in lines.values() if separator != " ")
    reader = csv.reader(texts, delimiter=separator, skipinitialspace=True, strict=True)
    try:
        for cells in reader:
            later = [line for cell in cells for line in cell.split("\n")[1:]]
            if any(is_file_name(part) for line in later for part in line.split(separator)):
                raise csv.Error("it swallows the next row")
            rows[number], number = [cell.strip() for cell in cells], first + reader.line_num
    except csv.Error as error:
        if separator in ",;":
            raise CapnbError(
                f"{path}, line {number}: a quote is not closed properly ({error}). Put the whole "
                'caption in quotes, and write each quote inside it as "".'
            ) from None
        rows = {}  # between tabs or bars, a quote often quotes nothing
    finally:
        csv.field_size_limit(usual_limit)
    parts = 1 if separator == " " else -1
    return rows or {n: [c.strip() for c in s.split(separator, parts)] for n, s in lines.items()}


def _records(rows: Rows, header: list[str], path: Path, reading: Reading) -> list[Record]:
    names = [name or f"column {i}" for i, name in enumerate(header, start=1)]
    names = [n if n not in names[:i] else f"{n} {i + 1}" for i, n in enumerate(names)]
    records = []
    for number, cells in rows.items():
        if len(cells) == 1 and cells[0] and not is_file_name(cells[0]):
            reading.report("lines that are not rows", f"{path.name} line {number}")
        elif any(cells) and cells != header:  # the header comes again where files were joined
            records.append(Record(f"line {number}", flatten(dict(zip(names, cells, strict=False)))))
    return records


def flatten(value: Any, name: str = "") -> dict[str, list[Any]]:
    """{"a": [{"b": 1}, {"b": 2}]} → {"a.b": ["1", "2"]}. A printed list counts as a list."""
    if isinstance(value, str) and _OPENING.match(value):
        value = _printed(value)
    if isinstance(value, list):
        items = [flatten(item, name) for item in value]
        keys = dict.fromkeys(key for item in items for key in item) or [name]
        return {key: [v for item in items for v in item.get(key, [""])] for key in keys}
    if not isinstance(value, dict):
        return {name: [value if isinstance(value, Path) else "" if value is None else str(value)]}
    speaker = value.get("from") or value.get("role")
    if name and isinstance(speaker, str) and (said := value.get("value") or value.get("content")):
        value = {speaker: said}  # a turn of a conversation is filed under who speaks
    found: dict[str, list[Any]] = {}
    for key, item in value.items():
        found |= flatten(item, f"{name}.{key}" if name else str(key))
    return found


def _printed(cell: str) -> Any:
    """What JSON, Python, NumPy, R or PostgreSQL printed into a cell; or else the cell as it is."""

    def evaluate(node: ast.AST | None) -> Any:
        match node:
            case ast.Constant(value):
                return value.decode() if isinstance(value, bytes) else value
            case ast.Name("nan" | "NA" | "null" | "NULL"):
                return None
            case ast.List(items) | ast.Tuple(items) | ast.Set(items) | ast.Call(_, items):
                return [evaluate(item) for item in items]
            case ast.Dict(keys, values):
                return dict(zip(map(evaluate, keys), map(evaluate, values), strict=True))
        raise ValueError

    try:
        if cell.strip().startswith(('["', "[\n", '[{"', '{"')) and "\\" in cell:
            with contextlib.suppress(ValueError):  # JSON has escapes that Python lacks
                return json.loads(cell)
        # NumPy prints no commas, and Python would join the strings.
        source = re.sub(rf"""{_STRING}(\s+(?=b?['"]))?""", lambda m: m[1] + "," * bool(m[2]), cell)
        with warnings.catch_warnings(action="ignore"):  # about a backslash that escapes nothing
            value = evaluate(ast.parse(source.strip(), mode="eval").body)
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return cell
    is_text = isinstance(value, list | dict) and re.search(r"""['"]|^\[(?!\d+\])""", cell)
    return value if is_text else cell
