"""A patch that builds the pipeline of mmpretrain's inferencer in mmpretrain's registry scope.

mmseg's `init_model` changes the default scope permanently. Upstream, mmpretrain overrides it only
while it builds the model. Earlier and later calls to mmseg are unaffected.
"""

from typing import Any

from mmengine.registry import DefaultScope
from mmpretrain.apis import ImageClassificationInferencer


def _init_pipeline(self: Any, cfg: Any) -> Any:
    with DefaultScope.overwrite_default_scope("mmpretrain"):
        return _upstream_init_pipeline(self, cfg)


# `__init__` cannot be patched: it is already running when `custom_imports` imports this module.
_upstream_init_pipeline = ImageClassificationInferencer._init_pipeline
ImageClassificationInferencer._init_pipeline = _init_pipeline
