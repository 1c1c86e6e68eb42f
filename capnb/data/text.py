"""Bytes to text: Unicode, or else the Windows-1252 that spreadsheets write."""

import json
import re
import warnings
from pathlib import Path

from capnb.errors import CapnbError, CapnbWarning

MAX_FILE_BYTES = 2**30
# Western text has its accents one or two at a time. Longer runs are another script, and this pair
# is an accent in UTF-8.
_NOT_WESTERN = re.compile(rb"[\x80-\xff]{4}|\xc3[\x80-\xbf]|[\x00\x81\x8d\x8f\x90\x9d]")


def read_text(path: Path, encoding: str | None = None) -> str:
    """The file's text, with every line end as a line feed."""
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise CapnbError(f"{path} is over {MAX_FILE_BYTES >> 20:,} MB. Split it into parts.")
        content = path.read_bytes()
        text = content.decode(encoding or json.detect_encoding(content))  # UTF-8, -16 or -32
    except OSError as error:
        raise CapnbError(f"Could not read {path}: {error.strerror}.") from None
    except LookupError:
        raise CapnbError(f"There is no encoding called {encoding!r}.") from None
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        what = f"line {line}: this is not {error.encoding}"
        if encoding or _NOT_WESTERN.search(content):
            raise CapnbError(f"{path}, {what}. Save it as UTF-8, or use --encoding.") from None
        message = f"{path.name}, {what}, so it is read as Windows-1252."
        warnings.warn(message, CapnbWarning, stacklevel=2)
        text = content.decode("cp1252")
    return text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
