"""A replacement for the removed `pkgutil.find_loader`, for mmengine and mmcv only.

They call it to detect the compiled mmcv. No optimizer with `paramwise_cfg` builds without it.
"""

from importlib.util import find_spec
from types import SimpleNamespace

from mmcv.utils import ext_loader
from mmengine.utils.dl_utils import misc

# Both callers only compare the result with None.
misc.pkgutil = ext_loader.pkgutil = SimpleNamespace(find_loader=find_spec)
