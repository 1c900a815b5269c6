"""A patch that stops albumentations from querying PyPI for updates.

mmseg and mmpretrain import albumentations whenever it is installed.
"""

import os

os.environ.setdefault("NO_ALBUMENTATIONS_UPDATE", "1")
