"""Unoptimized networks for tests."""

import torch
from mmengine.config import Config
from mmengine.registry import MODELS, DefaultScope

import enformer_mm.seg  # noqa: F401
from enformer_mm.files.shipped import find_config


def build_network(config, **overrides):
    """Build a seeded network from `config`, a shipped config name or an mmseg model config."""
    scope = "mmseg"
    if isinstance(config, str):
        cfg = Config.fromfile(find_config(config))
        config, scope = cfg.model, cfg.default_scope
    torch.manual_seed(0)
    with DefaultScope.overwrite_default_scope(scope):
        return MODELS.build({**config, **overrides})
