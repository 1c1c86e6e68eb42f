"""Scoring captions: the standard metrics, and CIDEr-D as a fast reward."""

from capnb.metrics.cider import CiderD
from capnb.metrics.scores import score, score_each

__all__ = ["CiderD", "score", "score_each"]
