"""From a model's next-token predictions to whole captions."""

from capnb.decoding.beam import Captions, beam_search
from capnb.decoding.maps import attention_maps
from capnb.decoding.sampling import greedy, sample

__all__ = ["Captions", "attention_maps", "beam_search", "greedy", "sample"]
