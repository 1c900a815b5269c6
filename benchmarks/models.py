"""Print each shipped model's parameter count, GMACs and CPU latency per frame."""

import timeit
from functools import partial

import torch
from contenders import build_baseline_model
from timing import describe_hardware
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from enformer_mm.acceleration.plan import ExecutionMode, accelerate_network
from enformer_mm.files.shipped import list_shipped_configs
from enformer_mm.report.tables import Table

rows = []
for name in list_shipped_configs():
    if name.startswith("demo") or name == "enformer_lite":
        continue
    model, size = build_baseline_model(name, "cpu")
    images = torch.zeros(1, 3, size, size)
    model.eval().requires_grad_(False)
    with FlopCounterMode(display=False) as counter, sdpa_kernel(SDPBackend.MATH):
        model(images)
    parameters = sum(parameter.numel() for parameter in model.parameters())
    accelerate_network(model, ExecutionMode.INFERENCE, torch.device("cpu"))
    with torch.inference_mode():
        seconds = min(
            timeit.repeat(
                partial(model, images.contiguous(memory_format=torch.channels_last)),
                number=1,
                repeat=3,
            )
        )
    rows.append(
        [
            name,
            str(size),
            f"{parameters / 1e6:.1f}",
            f"{counter.get_total_flops() / 2e9:.1f}",
            f"{seconds * 1e3:.0f}",
        ]
    )
print(
    describe_hardware(),
    Table(["config", "size", "parameters, M", "GMAC", "ms"], rows).to_markdown().replace("\\", ""),
    sep="\n\n",
)
