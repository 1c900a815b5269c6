"""A patch that disables mmpretrain's multimodal models if transformers 5 or later is installed.

With that version and pycocotools, `import mmpretrain.models` raises TypeError in BLIP, and those
models cannot run.
"""

from importlib.metadata import version

from mmpretrain.utils import dependency

if dependency.WITH_MULTIMODAL and int(version("transformers").split(".")[0]) >= 5:
    dependency.WITH_MULTIMODAL = False
