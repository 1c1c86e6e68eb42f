"""Writing the small files and archives that the readers are tested on."""

import csv
import io
import tarfile
import zipfile

import capnb


def as_bytes(content):
    return content if isinstance(content, bytes) else content.encode()


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(as_bytes(content))
    return folder


def packed(files, suffix=".zip"):
    """An archive's bytes. A TarInfo or ZipInfo may stand in for a name."""
    content = io.BytesIO()
    if suffix == ".zip":
        with zipfile.ZipFile(content, "w", zipfile.ZIP_DEFLATED) as archive:
            for name, member in files.items():
                archive.writestr(name, member)
        return content.getvalue()
    compression = {".tar": "", ".tgz": "gz"}.get(suffix, suffix.rpartition(".")[2])
    with tarfile.open(fileobj=content, mode=f"w:{compression}") as archive:
        for name, member in files.items():
            info = tarfile.TarInfo(name) if isinstance(name, str) else name
            info.size = len(as_bytes(member))
            archive.addfile(info, io.BytesIO(as_bytes(member)))
    return content.getvalue()


def table(*rows):
    csv.writer(text := io.StringIO()).writerows(rows)
    return text.getvalue()


def workbook(**sheets):
    """The least that a spreadsheet program opens."""

    def cell(value):
        is_text = isinstance(value, str)
        return (
            f'<c t="inlineStr"><is><t>{value}</t></is></c>' if is_text else f"<c><v>{value}</v></c>"
        )

    names = "".join(f'<sheet name="{name}" r:id="{name}"/>' for name in sheets)
    kind = "http://schemas.openxmlformats.org/officeDocument/2006/relationships"
    link = f'<Relationship Id="{{0}}" Type="{kind}/{{1}}" Target="{{2}}.xml"/>'.format
    links = "".join(link(name, "worksheet", f"worksheets/{name}") for name in sheets)
    root = link("a", "officeDocument", "xl/workbook")
    files = {
        "_rels/.rels": f"<Relationships>{root}</Relationships>",
        "xl/workbook.xml": f"<workbook><sheets>{names}</sheets></workbook>",
        "xl/_rels/workbook.xml.rels": f"<Relationships>{links}</Relationships>",
    }
    for name, rows in sheets.items():
        body = "".join(f"<row>{''.join(map(cell, row))}</row>" for row in rows)
        files[f"xl/worksheets/{name}.xml"] = f"<worksheet><sheetData>{body}</sheetData></worksheet>"
    return packed(files)


def load(path, **options):
    return capnb.load_dataset(path, warn=False, **options)


def by_file(dataset):
    return {example.image.name: list(example.captions) for example in dataset.examples}
