"""The networks. They know nothing of files, devices, progress bars or plots."""

from torch import nn

from capnb.errors import CapnbError
from capnb.models.camel import Camel
from capnb.models.cells import FUNCTIONS, GraphCell
from capnb.models.ensemble import Ensemble
from capnb.models.interface import CaptionModel, ModelClass, Regions, State, Step, build_custom
from capnb.models.layers import Standardize
from capnb.models.open_vocabulary import NameTable, OpenVocabulary
from capnb.models.packing import pack, shift_right
from capnb.models.show_tell import ShowTell
from capnb.models.xlan import Xlan
from capnb.settings import ModelSettings

__all__ = [
    "FUNCTIONS", "Camel", "CaptionModel", "Ensemble", "GraphCell", "ModelClass", "NameTable",
    "OpenVocabulary", "Regions", "ShowTell", "Standardize", "State", "Step", "Xlan", "build_model",
    "count_parameters", "pack", "shift_right",
]  # fmt: skip


def build_model(
    settings: ModelSettings,
    feature_width: int,
    vocabulary_size: int,
    model_class: ModelClass | None = None,
) -> CaptionModel:
    """`model_class` builds the custom family. No code is ever looked up by its name."""
    if settings.family == "camel":
        return Camel(settings, feature_width, vocabulary_size)
    if settings.family == "show-tell":
        return ShowTell(settings, feature_width, vocabulary_size)
    if settings.family == "xlan":
        return Xlan(settings, feature_width, vocabulary_size)
    if model_class is None:
        raise CapnbError(
            f"This model is a {settings.name}, a class of your own, and loading never imports "
            f"code. Pass the class in Python, as in load_captioner(folder, model={settings.name})."
        )
    return build_custom(model_class, feature_width, vocabulary_size)


def count_parameters(model: nn.Module) -> int:
    return sum(parameter.numel() for parameter in model.parameters())
