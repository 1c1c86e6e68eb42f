"""Bytes to text, in whichever encoding a file was saved."""

from pathlib import Path

from charset_normalizer import from_bytes

from capnb.errors import CapnbError

MAX_FILE_BYTES = 2**30
# Left to choose among a hundred, the detector mistakes a short Western file for a rarer encoding.
ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "cp1252"]


def read_text(path: Path, encoding: str | None = None) -> str:
    """The file's text, with every line end as a line feed."""
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise CapnbError(f"{path} is over {MAX_FILE_BYTES >> 20:,} MB. Split it into parts.")
        content = path.read_bytes()
        if encoding:
            text = content.decode(encoding)
        elif (
            best := from_bytes(content, cp_isolation=ENCODINGS, threshold=1.0).best()
        ) is not None:
            text = str(best)
        else:
            raise CapnbError(
                f"{path} is not text in UTF-8, UTF-16 or Windows-1252. Save it as UTF-8, or name "
                "its encoding with --encoding."
            )
    except OSError as error:
        raise CapnbError(f"Could not read {path}: {error.strerror}.") from None
    except (LookupError, UnicodeError) as error:
        raise CapnbError(f"Could not read {path} as {encoding}: {error}.") from None
    return text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
