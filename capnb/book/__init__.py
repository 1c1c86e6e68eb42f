"""What the chapters use to train, draw and explain. It changes with the book: build on `capnb`."""

from capnb.book.display import check_answer, show_captions, show_source, table
from capnb.book.lab import Lab, Run, begin
from capnb.book.photos import photos

__all__ = ["Lab", "Run", "begin", "check_answer", "photos", "show_captions", "show_source", "table"]
