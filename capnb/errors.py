"""The errors and warnings that a user can act on."""

import re
import warnings

CAUTION = "The model is small, and its captions can be wrong."  # shown wherever captions are


def printable(text: object) -> str:
    """A terminal obeys the control characters in a file's name, so they are spelled out."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda c: f"\\x{ord(c[0]):02x}", str(text))


class _Printable(Exception):
    def __str__(self) -> str:
        return printable(super().__str__())


class CapnbError(_Printable):
    """A mistake in the input or the environment. The message names the cause and the fix."""


class CapnbWarning(_Printable, UserWarning):
    """The work went on, but the result may not be what was expected."""


def warn(message: str) -> None:
    warnings.warn(message, CapnbWarning, stacklevel=3)


def is_out_of_memory(error: Exception) -> bool:
    """PyTorch raises a RuntimeError, in words that depend on the device and the system."""
    signs = ("out of memory", "can't allocate memory", "not enough memory", "bad_alloc")
    return isinstance(error, MemoryError) or any(sign in str(error) for sign in signs)
