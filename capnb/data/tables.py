"""Caption tables: CSV, TSV and Flickr's token files, with or without a header."""

import csv
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from capnb.data.entries import (
    SPLIT_NAMES,
    Columns,
    Entry,
    Reading,
    ambiguous,
    make_entry,
    named_columns,
    plain_name,
)
from capnb.data.images import IMAGE_SUFFIXES
from capnb.errors import CapnbError

SEPARATORS = "\t,;|"
TOP_LINES = 30  # a header, or the first row, must come within this many lines that hold text
_SUFFIX = "(?:" + "|".join(map(re.escape, sorted(IMAGE_SUFFIXES))) + r")(?:\.\d+)?(?:#\d+)?"
_IMAGE_NAME = re.compile(rf".+{_SUFFIX}", re.IGNORECASE)


@dataclass(frozen=True)
class Layout:
    separator: str
    columns: Columns
    names: list[str]  # the header, or blanks if there is none
    start: int  # lines before the first row


def read_table(text: str, path: Path, reading: Reading) -> Iterator[Entry]:
    lines = text.split("\n")
    layout = _find_layout(lines, path, reading)
    columns, width = layout.columns, len(layout.names)
    header = [plain_name(name) for name in layout.names]
    for number, cells in _rows(lines, layout, path):
        place = f"line {number}"
        if not cells or (any(header) and [plain_name(cell) for cell in cells] == header):
            continue  # an empty row, or the header again where two files were joined
        if len(cells) == 1 and not _is_image(cells[0]):
            reading.report("lines that are not rows", f"{path.name} {place}")
            continue
        if len(cells) > width:
            cells = _rejoined(lines[number - 1], layout, f"{path}, {place}")
            reading.report("captions with an unquoted separator", f"{path.name} {place}")
        elif len(cells) == 2 and header[1:] == ["commentnumber", "comment"]:
            cells = [cells[0], *cells[1].split(maxsplit=1)]  # a row of Kaggle's Flickr30k lacks a |
        cells += [""] * (width - len(cells))
        split = "" if columns.split is None else cells[columns.split]
        for caption in [cells[i] for i in columns.captions if cells[i]] or [""]:
            yield make_entry(cells[columns.image], caption, split, path, place)


def _is_image(cell: str) -> bool:
    return bool(_IMAGE_NAME.fullmatch(cell))


def _trimmed(cells: list[str]) -> list[str]:
    cells = [cell.strip() for cell in cells]
    while cells and not cells[-1]:
        cells.pop()
    return cells


def _cells(line: str, separator: str) -> list[str]:
    return _trimmed(next(csv.reader([line[:100_000]], delimiter=separator, skipinitialspace=True)))


def _find_layout(lines: list[str], path: Path, reading: Reading) -> Layout:
    top = [(i, line) for i, line in enumerate(lines[:10_000]) if line.strip(SEPARATORS + ' "')]
    top = top[:TOP_LINES]
    for position, (i, line) in enumerate(top):
        readings = {s: _cells(line, s) for s in SEPARATORS if s in line}
        for separator, cells in readings.items():
            columns = named_columns(cells, reading, f"{path}, line {i + 1}")
            if columns and not any(map(_is_image, cells)):
                return Layout(separator, columns, cells, i + 1)
        # The true separator leaves a file name alone in its cell, and so makes that cell shortest.
        with_image = {
            separator: min(map(len, names))
            for separator, cells in readings.items()
            if len(cells) > 1 and (names := list(filter(_is_image, cells)))
        }
        if with_image and not (reading.image_column or reading.caption_column):
            separator = min(with_image, key=with_image.__getitem__)
            layout = _layout_by_content(top, position, separator, path)
            for j in (j for j, above in top if j < layout.start and separator in above):
                reading.report("lines taken as a title or header", f"{path.name} line {j + 1}")
            return layout
    raise CapnbError(
        f"{path} has no image column and caption column in its first {TOP_LINES} lines"
        + (f" (line {top[0][0] + 1} is {top[0][1][:60]!r})" if top else ": it is empty")
        + ". Give it the header image,caption, or use --image-column and --caption-column."
    )


def _layout_by_content(
    top: list[tuple[int, str]], first: int, separator: str, path: Path
) -> Layout:
    """With no known header, one column must hold file names and one other, words."""
    rows = [_cells(line, separator) for _, line in top[first:]]
    image = next(i for i, cell in enumerate(rows[0]) if _is_image(cell))
    rows = [row for row in rows if len(row) > max(image, 1) and _is_image(row[image])]
    width, start = min(map(len, rows)), top[first][0]
    others = {i: [row[i] for row in rows] for i in range(width) if i != image}
    splits = [i for i, cells in others.items() if all(c.lower() in SPLIT_NAMES for c in cells)]
    worded = [i for i, cells in others.items() if i not in splits and any(map(_has_letters, cells))]
    if "#" in rows[0][image] and image + 1 in worded:  # a token file: the caption comes next
        worded = [image + 1]
    above = _cells(top[first - 1][1], separator) if first else []
    if above and len(above) < width and _is_image(above[0]):  # a first row with no caption
        start = top[first - 1][0]
    names = above if len(above) == width else [""] * width
    if len(worded) > 1 and not any(names):
        raise CapnbError(
            f"{path}, line {start + 1}: columns {worded[0] + 1} and {worded[1] + 1} both hold "
            "text. Add a header, such as image,caption, to say which is the caption."
        )
    if len(worded) > 1:
        raise ambiguous([names[i] for i in worded], "caption", f"{path}, line {start}")
    if not worded:
        raise CapnbError(f"{path}, line {start + 1}: there are file names but no captions.")
    return Layout(separator, Columns(image, (worded[0],), next(iter(splits), None)), names, start)


def _has_letters(cell: str) -> bool:
    return any(map(str.isalpha, cell))


def _rows(lines: list[str], layout: Layout, path: Path) -> list[tuple[int, list[str]]]:
    """(line number, cells). Between tabs or bars, a quote often quotes nothing."""
    body, separator = lines[layout.start :], layout.separator
    next_row = re.compile(rf"\n.*{_SUFFIX}\s*(?:{re.escape(separator)}|$)", re.IGNORECASE)
    reader = csv.reader(
        (line.rstrip(" ") + "\n" for line in body),
        delimiter=separator,
        skipinitialspace=True,
        strict=True,
    )
    rows, number = [], layout.start + 1
    try:
        for cells in reader:
            if any("\n" in cell and next_row.search(cell) for cell in cells):
                raise csv.Error("it swallows the next row")
            rows.append((number, _trimmed(cells)))
            number = layout.start + reader.line_num + 1
    except csv.Error as error:
        if separator in ",;":
            raise CapnbError(
                f"{path}, line {number}: a quote is not closed properly ({error}). Put the whole "
                'caption in quotes, and write each quote inside it as "".'
            ) from None
        return [
            (n, _trimmed(line.split(separator))) for n, line in enumerate(body, layout.start + 1)
        ]
    return rows


def _rejoined(line: str, layout: Layout, where: str) -> list[str]:
    """A row with too many cells has one reading only if its single caption comes last."""
    width = len(layout.names)
    cells = [cell.strip() for cell in line.split(layout.separator, width - 1)]
    if layout.columns.captions != (width - 1,) or any(cell.startswith('"') for cell in cells):
        raise CapnbError(
            f"{where}: this row has more than the table's {width} columns. Put quotes around a "
            f"caption that contains {layout.separator!r}."
        )
    return cells
