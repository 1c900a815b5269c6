"""The segmentation plugin's encoders, heads and losses."""

import math

import numpy as np
import pytest
import timm
import torch
import torch.nn.functional as F
from networks import build_network
from safetensors.torch import save_file

from enformer_mm.components.weight_init import SkipWeightInit
from enformer_mm.errors import UserError
from enformer_mm.files.shipped import list_shipped_configs
from enformer_mm.seg.models import DiceBCELoss, StructureLoss, TimmEncoder
from enformer_mm.seg.models.presence import compute_joint_logits


def build_with_tiled_weights(name):
    """Return the shipped network `name` with weights tiled from one noise vector.

    Tiling is faster than random initialization.
    """
    with SkipWeightInit():
        model = build_network(name)
    noise = np.random.default_rng(0).standard_normal(4099, np.float32)
    for weight in model.parameters():
        scale = (weight[0].numel() if weight.ndim > 1 else 100) ** -0.5
        weight.data = torch.from_numpy(np.resize(noise * scale, weight.shape))
    return model.eval()


def test_ensemble_supports_three_encoders_and_multiples_of_32():
    small_encoder = dict(type="CBEncoder", widths=(8,) * 6)
    model = build_network(
        dict(
            type="EnsembleSegmentor",
            encoders=[
                dict(type="TimmEncoder", model_name="coat_lite_tiny"),
                small_encoder,
                small_encoder,
            ],
            decoders=[None, None, dict(type="CBDecoder")],
            decode_head=dict(
                type="FusionDecoderHead",
                num_decoded=1,
                channels=8,
                num_classes=3,
            ),
        )
    )
    for size in ((64, 96), (32, 32), (96, 32)):
        assert model(torch.zeros(2, 3, *size)).shape == (2, 3, *size)
    with pytest.raises(UserError, match="multiples of 32"):
        model(torch.zeros(2, 3, 50, 64))


@pytest.mark.parametrize(
    "name", [name for name in list_shipped_configs() if name != "enformer_lite"]
)
def test_forward_hooks_receive_unmodified_tensors_of_every_convolution(name):
    model, activations = build_with_tiled_weights(name), {}
    # smp's PSPNet keeps two stages of its ResNet that it never runs.
    unused_stages = ("encoder.layer3", "encoder.layer4") if name == "pspnet" else ()
    convolutions = {
        layer: path
        for path, layer in model.named_modules()
        if isinstance(layer, torch.nn.modules.conv._ConvNd)
        and not any(stage in path for stage in unused_stages)
    }

    def record_activations(layer, inputs, output):
        activations[convolutions[layer]] = [(x, x.clone()) for x in (inputs[0], output)]

    for layer in convolutions:
        layer.register_forward_hook(record_activations)
    size = 128 if name == "pan" else 64
    with torch.no_grad():
        model(torch.randn(1, 3, size, size))
    assert activations.keys() == set(convolutions.values())
    for path, pairs in activations.items():
        if ".model." not in path:  # timm and smp use in-place operations.
            assert all(torch.equal(*pair) for pair in pairs), path


@pytest.mark.parametrize(
    ("name", "widths"),
    [
        ("enformer_lite_mini", [64, 128, 320, 512, 64, 64, 128, 128]),
        ("fcbformer", [64, 32]),
        ("demo_cls", 48),
        ("gastrofuse_pretrained", 128 + 512),
    ],
)
def test_head_infers_in_channels_from_encoders(name, widths):
    with SkipWeightInit():
        *_, head = build_network(name).children()
    assert head.in_channels == widths


def test_ensemble_infers_upstream_channels_unless_specified():
    resnet, head = dict(type="ResNet", depth=18), dict(type="FCNHead", channels=8, num_classes=3)
    model = build_network(
        dict(
            type="EnsembleSegmentor",
            encoders=[resnet],
            decoders=[dict(type="PLDPlus", channels=32)],
            decode_head=head,
            auxiliary_head=[head | dict(in_index=2), head | dict(in_channels=7)],
        )
    )
    heads = [model.decode_head, *model.auxiliary_head]
    assert [head.in_channels for head in heads] == [32, 256, 7]
    assert all(layer.training for layer in model.modules())
    assert not model.encoders[0].bn1.num_batches_tracked
    with pytest.raises(UserError, match="give 4 maps"):
        build_network(
            dict(type="EnsembleSegmentor", encoders=[resnet], decode_head=head | dict(in_index=4))
        )
    classifier = build_network("gastrofuse_deep", backbone=resnet)
    assert classifier(torch.zeros(2, 3, 32, 32)).shape == (2, 8)


def test_timm_encoder_loads_only_matching_weights_from_file(tmp_path):
    source = timm.create_model("test_resnet").state_dict()
    save_file(source, tmp_path / "matching.safetensors")
    torch.save({"other.weight": torch.zeros(1)}, tmp_path / "mismatched.pth")
    encoder = TimmEncoder("test_resnet", str(tmp_path / "matching.safetensors"))
    encoder.init_weights()
    assert all(torch.equal(value, source[key]) for key, value in encoder.model.state_dict().items())
    with pytest.raises(UserError, match="not weights of test_resnet"):
        TimmEncoder("test_resnet", str(tmp_path / "mismatched.pth")).init_weights()


def test_timm_encoder_resizes_vit_levels_to_strides():
    levels = TimmEncoder("test_vit", strides=(4, 8, 16, 32))(torch.zeros(1, 3, 64, 96))
    assert [tuple(level.shape[2:]) for level in levels] == [(16, 24), (8, 12), (4, 6), (2, 3)]


def test_dice_bce_loss_matches_formula():
    logits, target = torch.zeros(1, 1, 1, 5), torch.tensor([[[1, 1, 0, 0, 255]]])
    expected = (math.log(2) + 1 - (2 * 1 + 0.7) / (2 + 2 + 0.7)) / 2
    assert DiceBCELoss()(logits, target).item() == pytest.approx(expected)
    expected_reweighted = 0.2 * math.log(2) + 0.8 * (1 - (2 * 1 + 0.7) / (2 + 2 + 0.7))
    assert DiceBCELoss(entropy_share=0.2)(logits, target).item() == pytest.approx(
        expected_reweighted
    )
    assert DiceBCELoss()(logits - 30, target * 0).item() == pytest.approx(0, abs=1e-6)


def test_dice_bce_loss_can_exclude_empty_images():
    logits, target = torch.zeros(2, 1, 1, 4), torch.tensor([[[1, 1, 0, 0]], [[0, 0, 0, 0]]])
    logits[1] = 9
    expected = (math.log(2) + (1 - (2 * 1 + 0.7) / (2 + 2 + 0.7)) / 2) / 2
    loss = DiceBCELoss(dice_on_empty=False, entropy_on_empty=False)
    assert loss(logits, target).item() == pytest.approx(expected)


def test_structure_loss_matches_formula():
    logits, target_mask = torch.randn(1, 1, 40, 40), torch.zeros(1, 1, 40, 40)
    target_mask[..., 5:30, 10:20] = 1
    weight, probabilities = (
        1 + 5 * (F.avg_pool2d(target_mask, 31, 1, 15) - target_mask).abs(),
        logits.sigmoid(),
    )
    entropy = (
        F.binary_cross_entropy(probabilities, target_mask, weight, reduction="sum") / weight.sum()
    )
    iou = ((probabilities * target_mask * weight).sum() + 1) / (
        ((probabilities + target_mask - probabilities * target_mask) * weight).sum() + 1
    )
    torch.testing.assert_close(StructureLoss()(logits, target_mask[:, 0].long()), entropy + 1 - iou)


@pytest.mark.parametrize("loss", [DiceBCELoss(), StructureLoss()])
def test_losses_are_equal_for_one_and_two_channels(loss):
    logits, target = torch.randn(2, 1, 8, 8), torch.randint(2, (2, 8, 8))
    torch.testing.assert_close(
        loss(torch.cat([logits * 0, logits], 1), target), loss(logits, target)
    )


def test_joint_logits_multiply_probabilities():
    first_logits, second_logits = torch.linspace(-90, 90, 19)[:, None], torch.linspace(-9, 9, 7)
    torch.testing.assert_close(
        compute_joint_logits(first_logits, second_logits).sigmoid(),
        first_logits.sigmoid() * second_logits.sigmoid(),
    )


def test_timm_encoder_freezes_by_substring_and_rejects_unknown_tag():
    encoder = TimmEncoder("test_vit", pretrained=False, frozen="patch_embed")
    frozen = [name for name, parameter in encoder.named_parameters() if not parameter.requires_grad]
    assert frozen == [f"model.model.patch_embed.proj.{name}" for name in ("weight", "bias")]
    with pytest.raises(UserError, match="cannot build"):
        TimmEncoder("resnet18.imagenet")
