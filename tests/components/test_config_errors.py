"""Config errors become `UserError`; bugs in a component keep their traceback."""

import pytest
from networks import build_network
from torch import nn

from enformer_mm.components.building import wrap_config_errors
from enformer_mm.errors import UserError
from enformer_mm.seg.models import convolution_branch

HEAD = dict(type="FusionDecoderHead", in_channels=[8] * 4)
ENCODER = dict(type="CBEncoder", widths=(8,) * 6)
SEGMENTOR = dict(type="EnsembleSegmentor", decode_head=dict(type="FusionDecoderHead"))


class CustomComponent(nn.Module):
    def __init__(self, init_callback):
        super().__init__()
        init_callback(self)


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        (dict(type="CBEncodr"), "build: CBEncodr is not in the mmseg::model registry"),
        (dict(type="PLDPlus"), "missing 1 required positional argument: 'in_channels'"),
        (ENCODER | dict(width=8), "unexpected keyword argument 'width'"),
        (HEAD | dict(chanels=8), "unexpected keyword argument 'chanels'"),
        (HEAD | dict(channels="many"), "FusionDecoderHead got channels='many', but expects int"),
        (HEAD | dict(num_classes="2"), "got num_classes='2', but expects int"),
        (HEAD | dict(out_channels=5), "out_channels should be equal to num_classes"),
        (ENCODER | dict(widths=8), r"widths=8, but expects Sequence\[int\]"),
        (ENCODER | dict(out_indices=()), "needs at least one index"),
        (ENCODER | dict(out_indices=(6,)), "each below 6"),
        (SEGMENTOR | dict(encoders=ENCODER), "got encoders="),
        (SEGMENTOR | dict(encoders=[dict(depth=18)]), 'must contain the key "type"'),
        (dict(type="PraNetHead", in_channels=[8] * 4), "got 4 inputs, but needs 3"),
        (dict(type="TimmEncoder", model_name="test_resnet", dept=3), "keyword argument 'dept'"),
        (dict(type="ResNet", depth=19), "invalid depth 19"),
        (dict(type="ResNet", depth=18, num_stages=9), "AssertionError in ResNet.__init__"),
    ],
)
def test_invalid_config_raises_user_error(config, expected):
    with pytest.raises(UserError, match=expected), wrap_config_errors():
        build_network(config)


@pytest.mark.parametrize(
    ("init_callback", "error_type"),
    [
        (lambda module: module.missing, AttributeError),
        (lambda module: {}["missing"], KeyError),
        (lambda module: len(module), TypeError),
        (lambda module: nn.Conv2d(1), TypeError),
    ],
)
def test_bug_in_custom_component_propagates(init_callback, error_type):
    with pytest.raises(error_type), wrap_config_errors():
        build_network(dict(type=CustomComponent, init_callback=init_callback))


@pytest.mark.parametrize(
    ("name", "replacement", "error_type"),
    [
        ("STEPS_PER_LEVEL", None, TypeError),
        ("nn", None, AttributeError),
        ("_compute_layer_out_channels", {}.__getitem__, KeyError),
    ],
)
def test_bug_in_package_component_propagates(monkeypatch, name, replacement, error_type):
    monkeypatch.setattr(convolution_branch, name, replacement)
    with pytest.raises(error_type), wrap_config_errors():
        build_network(ENCODER)


def test_custom_component_can_reject_a_value():
    def reject_value(module):
        raise ValueError("depth must be positive")

    with pytest.raises(UserError, match="depth must be positive"), wrap_config_errors():
        build_network(dict(type=CustomComponent, init_callback=reject_value))
