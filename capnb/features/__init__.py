"""From pictures to feature vectors, and keeping those on disk."""

from capnb.features.backbones import Backbone
from capnb.features.extract import Features, extract_features
from capnb.features.store import FeatureStore

__all__ = ["Backbone", "FeatureStore", "Features", "extract_features"]
