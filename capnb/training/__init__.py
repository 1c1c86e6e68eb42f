"""Objectives, the mean teacher, and the one loop that trains every model."""

from capnb.training.loop import History
from capnb.training.run import train

__all__ = ["History", "train"]
