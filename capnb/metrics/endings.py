"""Counting captions that break off in the middle of a phrase."""

from collections.abc import Iterable

from capnb.data.words import split_words

# Words that promise another. "down", "up" and "off" are absent: they end sentences well.
DANGLING = {
    "a", "an", "the", "and", "or", "of", "with", "in", "on", "at", "to", "for", "from", "by",
    "into", "onto", "near", "next", "while", "as", "is", "are", "its", "his", "their", "that", "'s",
}  # fmt: skip


def breaks_off(caption: str) -> bool:
    words = split_words(caption)
    return not words or words[-1] in DANGLING


def broken_ending_rate(captions: Iterable[str]) -> float:
    """The percentage of captions that are empty or end on an article, preposition or the like."""
    broken = [breaks_off(caption) for caption in captions]
    return 100 * sum(broken) / max(len(broken), 1)
