"""Classifiers and backbones, registered in mmpretrain's `MODELS`."""

from mmpretrain.registry import MODELS

from enformer_mm.cls.models.branches import DeepCNN, ShallowCNN
from enformer_mm.cls.models.classifier import GastroClassifier
from enformer_mm.cls.models.gastrofuse import GastroFuseNet
from enformer_mm.components.timm_encoder import TimmEncoder

MODELS.register_module(module=TimmEncoder)

__all__ = ["DeepCNN", "GastroClassifier", "GastroFuseNet", "ShallowCNN", "TimmEncoder"]
