"""Text tables and workbooks as records.

A table starts at a header with standard names, or else at the first row that names a picture. Its
separator is the one that leaves those names alone in their cells. A general CSV sniffer counts
separators instead, and so cuts a Flickr token file at the commas inside its captions.
"""

import csv
import re
from pathlib import Path

from capnb.data.fields import CAPTION, IMAGE, PREDICTION, Reading, Record, base_name, flatten, plain
from capnb.data.locate import is_file_name
from capnb.errors import CapnbError

TOP_LINES = 30  # a header, or the first row, must come within this many lines of text
_AFTER_NAME = r"\s*:+\s+|\s+(?:[-–—=>]+\s+)?"  # "a.jpg A dog", "a.jpg: A dog" or "a.jpg - A dog"

Rows = dict[int, list[str]]  # cells, by line number


def read_table(text: str, path: Path, reading: Reading) -> list[Record]:
    lines = dict(enumerate(text.split("\n"), start=1))
    top = [number for number, line in lines.items() if line.strip('\t|;, "')][:TOP_LINES]
    cuts = {(n, s): _cells(lines[n][:100_000], s) for n in top for s in "\t|;, "}
    if not (start := _table_start(cuts, path, reading)):
        return []
    first, separator, names = start
    rows = _rows({n: line for n, line in lines.items() if n >= first}, separator, path)
    for number, cells in rows.items():
        if any(cells[len(names) :]):  # Only a caption in the last column can take in the rest.
            *before, rest = rows[number] = lines[number].split(separator, len(names) - 1)
            is_caption = base_name(names[-1]) in CAPTION | PREDICTION or names == ["", ""]
            if not is_caption or separator == "\t" or '"' in "".join(before) + rest.lstrip()[:1]:
                raise CapnbError(f"{path}, line {number}: the row has more cells than columns.")
            reading.report("captions with an unquoted separator", f"{path.name} line {number}")
        elif len(cells) == 2 and names[1:] == ["comment_number", "comment"]:
            cells[1:] = cells[1].split(maxsplit=1)  # one row of Kaggle's Flickr30k lacks a bar
    return _records(rows, names, path, reading)


def read_sheets(path: Path, reading: Reading) -> dict[str, list[Record]]:
    import python_calamine

    try:
        book = python_calamine.load_workbook(path)
        sheets = {name: book.get_sheet_by_name(name).to_python(False) for name in book.sheet_names}
    except python_calamine.CalamineError as error:
        raise CapnbError(f"Could not read {path}: {error}.") from None
    tables: dict[str, list[Record]] = {name: [] for name in sheets if sheets[name]}
    for name, sheet in sheets.items():
        # A spreadsheet keeps 15 digits. A longer number gets an exponent, and is refused as an id.
        texts = ([f"{c:.15g}" if type(c) in (int, float) else str(c) for c in row] for row in sheet)
        rows = {number: cells for number, cells in enumerate(texts, start=1) if any(cells)}
        if start := _table_start({(n, ""): rows[n] for n in list(rows)[:TOP_LINES]}, path, reading):
            body = {number: cells for number, cells in rows.items() if number >= start[0]}
            tables[name] = _records(body, start[2], path, reading)
    return tables


def _cells(line: str, separator: str) -> list[str]:
    if separator == " ":
        return re.split(_AFTER_NAME, line.strip(), maxsplit=1)
    return [c.strip() for c in next(csv.reader([line], delimiter=separator, skipinitialspace=True))]


def _table_start(
    cuts: dict[tuple[int, str], list[str]], path: Path, reading: Reading
) -> tuple[int, str, list[str]] | None:
    """The first row's line, the separator and the header, from the top lines cut in each way."""
    options = {plain(option) for option in (reading.image_column, reading.text_column) if option}
    for wanted in ("file", "id"):  # A title may hold what looks like an id, so files come first.
        for (number, separator), cells in (cut for cut in cuts.items() if len(cut[1]) > 1):
            alone = cells[:1] if separator == " " else [c for c in cells if not {*c} & {*"\t|;,"}]
            names, types = set(map(plain, alone)), set(map(reading.type_of, alone))
            has_text = wanted == "id" or set(map(base_name, cells)) & (CAPTION | PREDICTION)
            is_header = names & options or (names & IMAGE and has_text)
            if is_header and separator != " " and "file" not in types:
                return number + 1, separator, cells
            if wanted in types and (wanted == "file" or "text" in map(reading.type_of, cells)):
                above = [n for n, s in cuts if n < number and s == separator]
                for line in above:
                    reading.report("lines taken as a title or header", f"{path.name} line {line}")
                header = cuts[above[-1], separator] if above else []
                return number, separator, header if len(header) == len(cells) else [""] * len(cells)
    return None


def _rows(lines: dict[int, str], separator: str, path: Path) -> Rows:
    if separator == " ":
        return {number: _cells(line, separator) for number, line in lines.items()}
    first, rows = min(lines, default=0), {}
    number, usual_limit = first, csv.field_size_limit(2**30)
    texts = (line.rstrip(" ") + "\n" for line in lines.values())
    reader = csv.reader(texts, delimiter=separator, skipinitialspace=True, strict=True)
    try:
        for cells in reader:
            later = [line for cell in cells for line in cell.split("\n")[1:]]
            if any(is_file_name(part) for line in later for part in line.split(separator)):
                raise csv.Error("it swallows the next row")
            rows[number], number = cells, first + reader.line_num
    except csv.Error as error:
        if separator in "\t|":  # Between tabs or bars, a quote often quotes nothing.
            return {number: line.split(separator) for number, line in lines.items()}
        raise CapnbError(
            f"{path}, line {number}: a quote is not closed properly ({error}). Put the whole "
            'caption in quotes, and write each quote inside it as "".'
        ) from None
    finally:
        csv.field_size_limit(usual_limit)
    return rows


def _records(rows: Rows, header: list[str], path: Path, reading: Reading) -> list[Record]:
    names = [name.strip() or f"column {i}" for i, name in enumerate(header, start=1)]
    names = [n if n not in names[:i] else f"{n} {i + 1}" for i, n in enumerate(names)]
    records = []
    for number, row in rows.items():
        cells = [cell.strip() for cell in row]
        if len(cells) == 1 and cells[0] and not is_file_name(cells[0]):
            reading.report("lines that are not rows", f"{path.name} line {number}")
        elif any(cells) and cells != header:  # the header comes again where files were joined
            records.append(Record(f"line {number}", flatten(dict(zip(names, cells, strict=False)))))
    return records
