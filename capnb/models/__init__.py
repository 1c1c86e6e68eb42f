"""The networks. They know nothing of files, devices, progress bars or plots."""

from torch import nn

from capnb.models.camel import Camel
from capnb.models.ensemble import Ensemble
from capnb.models.interface import CaptionModel, Regions, State, Step
from capnb.models.show_tell import ShowTell
from capnb.models.xlan import Xlan
from capnb.settings import CamelSettings, ModelSettings, ShowTellSettings

__all__ = [
    "Camel", "CaptionModel", "Ensemble", "Regions", "ShowTell", "State", "Step", "Xlan",
    "build_model", "count_parameters",
]  # fmt: skip


def build_model(settings: ModelSettings, feature_width: int, vocabulary_size: int) -> CaptionModel:
    if isinstance(settings, CamelSettings):
        return Camel(settings, feature_width, vocabulary_size)
    if isinstance(settings, ShowTellSettings):
        return ShowTell(settings, feature_width, vocabulary_size)
    return Xlan(settings, feature_width, vocabulary_size)


def count_parameters(model: nn.Module) -> int:
    return sum(parameter.numel() for parameter in model.parameters())
