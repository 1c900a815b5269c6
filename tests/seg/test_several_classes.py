"""Multi-class support in the networks, losses and augmentations."""

import math

import numpy as np
import pytest
import torch
from helpers import make_noise_image, save_image
from mmengine.structures import PixelData
from mmseg.structures import SegDataSample

from enformer_mm.components.network import build_model
from enformer_mm.configuration.loading import load_config
from enformer_mm.configuration.pretrained import remove_weight_sources
from enformer_mm.data.samples import IGNORE_INDEX
from enformer_mm.errors import UserError
from enformer_mm.seg import Network
from enformer_mm.seg.datasets import PolypDataset
from enformer_mm.seg.models import DiceBCELoss, StructureLoss
from enformer_mm.seg.models.presence import compute_presence_loss
from enformer_mm.tasks.segmentation import SegmentationTask

SMALL_ENCODERS = [dict(type="TimmEncoder", model_name="test_resnet", pretrained=False)]
UPSTREAM_HEAD = dict(type="FCNHead", channels=8, num_classes=2)
SIGMOID_OPTIONS = dict(
    out_channels=1, threshold=0.5, loss_decode=dict(type="CrossEntropyLoss", use_sigmoid=True)
)
MODELS = {
    "demo_seg": ("demo_seg", {}),
    "pranet": ("pranet", dict(encoders=[SMALL_ENCODERS[0] | dict(out_indices=(2, 3, 4))])),
    "polyp_pvt": ("polyp_pvt", dict(encoders=SMALL_ENCODERS)),
    "smp": (
        "fpn",
        dict(encoders=[dict(type="SmpNetwork", architecture="FPN", model_name="resnet18")]),
    ),
    "upstream": (
        "demo_seg",
        dict(decode_head=UPSTREAM_HEAD, auxiliary_head=[UPSTREAM_HEAD | SIGMOID_OPTIONS]),
    ),
    "upstream sigmoid": ("demo_seg", dict(decode_head=UPSTREAM_HEAD | SIGMOID_OPTIONS)),
}
PIXELS = torch.from_numpy(make_noise_image(0, 64, 64)).permute(2, 0, 1)[None].float()


def build_segmentor(name, classes, source=None):
    """Return the `Network` `name` for `classes`, with weights transferred from `source`.

    If `source` is None, the weights are random and non-zero.
    """
    config, overrides = MODELS[name]
    cfg, task = load_config(config), SegmentationTask(tuple(classes))
    for key, value in overrides.items():
        cfg.model[key] = value
    remove_weight_sources(cfg)
    Network.configure_classes(cfg, task)
    torch.manual_seed(len(classes))
    network = Network(build_model(cfg)).eval()
    network.task = task
    if source:
        weights = network.transfer_class_weights(source.model.state_dict(), source.task, task)
        network.model.load_state_dict(weights)
    else:
        for parameter in network.parameters():
            parameter.data += 0.05 * torch.randn_like(parameter)
    return network


@pytest.mark.parametrize("name", MODELS)
def test_transfer_to_three_classes_preserves_lesion_logits_and_trains(name):
    binary = build_segmentor(name, "p")
    multiclass = build_segmentor(name, "abc", binary)
    with torch.no_grad():
        source_logits, transferred_logits = binary(PIXELS), multiclass(PIXELS)
    assert transferred_logits.shape == (1, 4, 64, 64)
    torch.testing.assert_close(transferred_logits[:, :1], source_logits, atol=1e-4, rtol=1e-4)
    assert (transferred_logits[:, 1:].softmax(dim=1) - 1 / 3).abs().max() < 1e-5

    labels = torch.zeros(2, 1, 64, 64, dtype=torch.long)
    labels[0, :, :20], labels[0, :, 20:30], labels[:, :, 60:] = 1, 3, IGNORE_INDEX
    samples = [SegDataSample(gt_sem_seg=PixelData(data=label_map)) for label_map in labels]
    model = multiclass.model.train()
    loss, _ = model.parse_losses(model(torch.randn(2, 3, 64, 64), samples, mode="loss"))
    loss.backward()
    gradients = [parameter.grad for parameter in model.decode_head.parameters()]
    assert all(gradient is not None and gradient.isfinite().all() for gradient in gradients)


@pytest.mark.parametrize("name", ["demo_seg", "pranet", "upstream"])
@torch.no_grad()
def test_class_transfer_matches_classes_by_name(name):
    source = build_segmentor(name, "abc")
    source_logits = source(PIXELS)
    torch.testing.assert_close(
        build_segmentor(name, "cab", source)(PIXELS), source_logits[:, [0, 3, 1, 2]]
    )
    torch.testing.assert_close(build_segmentor(name, "axc", source)(PIXELS), source_logits)
    binary = build_segmentor(name, "p")
    round_trip = build_segmentor(name, "p", build_segmentor(name, "ab", binary))
    torch.testing.assert_close(round_trip(PIXELS), binary(PIXELS), atol=1e-4, rtol=1e-4)
    assert build_segmentor(name, "abcde", source)(PIXELS).shape[1] == 6


def test_head_and_loss_compile_without_graph_breaks():
    model, target = build_segmentor("demo_seg", "ab").model, torch.randint(3, (1, 16, 16))
    levels, head = model.extract_feat(PIXELS), model.decode_head

    def compute_loss():
        return head.loss_decode(head._compute_outputs(levels)[0], target)

    torch.testing.assert_close(
        torch.compile(compute_loss, backend="eager", fullgraph=True)(), compute_loss()
    )


def test_configure_classes_rejects_class_weight_of_wrong_length():
    cfg = load_config("demo_seg")
    cfg.model.decode_head = UPSTREAM_HEAD | dict(
        loss_decode=dict(type="DiceLoss", class_weight=[1, 2])
    )
    with pytest.raises(UserError, match="one for each of background, a, b"):
        Network.configure_classes(cfg, SegmentationTask(("a", "b")))


def make_softmax_logits(lesion_logits, class_probabilities):
    """Return the softmax logits for `lesion_logits` and the conditional `class_probabilities`."""
    return torch.cat(
        [
            0 * lesion_logits,
            lesion_logits + torch.tensor(class_probabilities).log().view(1, -1, 1, 1),
        ],
        dim=1,
    )


@pytest.mark.parametrize("loss", [DiceBCELoss(), StructureLoss()])
def test_multiclass_loss_equals_binary_loss_plus_class_entropy(loss):
    lesion_logits, target = torch.randn(3, 1, 8, 8), 2 * torch.randint(2, (3, 8, 8))
    target[1], target[2, :3] = 0, IGNORE_INDEX
    expected = loss(lesion_logits, torch.where(target == 2, 1, target)) - 0.25 * math.log(0.3)
    torch.testing.assert_close(
        loss(make_softmax_logits(lesion_logits, [0.6, 0.3, 0.1]), target), expected
    )


@pytest.mark.parametrize("loss", [DiceBCELoss(), StructureLoss()])
@pytest.mark.parametrize("fill", [0, 1, IGNORE_INDEX])
def test_ignored_pixels_have_zero_gradient(loss, fill):
    logits, target = torch.randn(2, 4, 8, 8, requires_grad=True), torch.full((2, 8, 8), fill)
    target[:, :3] = IGNORE_INDEX
    loss(logits, target).backward()
    assert logits.grad.isfinite().all()
    assert not logits.grad[:, :, :3].any()
    assert bool(logits.grad.any()) == (fill != IGNORE_INDEX)


def test_loss_upweights_small_and_rare_classes():
    target = torch.zeros(10, 40, 40, dtype=torch.long)
    target[:9, :30], target[9, :2, :2] = 1, 2
    lesion_logits = 40.0 * (target[:, None] > 0) - 20
    expected = 0.25 * -(3 * math.log(0.9) + math.log(0.1)) / 4
    assert DiceBCELoss()(
        make_softmax_logits(lesion_logits, [0.9, 0.1]), target
    ).item() == pytest.approx(expected, 1e-3)

    target[0, 30:32, :2] = 2  # A missed lesion, beside a class with 300 times its area.
    dice_loss = DiceBCELoss(smooth=1e-3, entropy_share=0, class_loss_weight=0)
    assert dice_loss(
        make_softmax_logits(lesion_logits, [0.5, 0.5])[:1], target[:1]
    ).item() == pytest.approx(0.5, 1e-3)


def test_presence_loss_excludes_predictions_on_ignored_pixels():
    mask, target = torch.tensor([[[[20.0, -20]]]]), torch.zeros(1, 1, 2, dtype=torch.long)
    relative_losses = [
        compute_presence_loss(torch.zeros(1), mask, labels, labels == IGNORE_INDEX, 0.5).item()
        / math.log(2)
        for labels in (
            target + torch.tensor(values)
            for values in ([IGNORE_INDEX, 0], [0, IGNORE_INDEX], [2, 0])
        )
    ]
    assert relative_losses == pytest.approx([0, 0.5, 1], abs=1e-6)


@pytest.mark.parametrize(
    "step",
    [
        dict(type="mmseg.EnFormerFrames"),
        dict(type="mmseg.ProcedureFrames", mosaic_prob=0.4, close_prob=0.2, small_prob=0.5),
    ],
)
def test_augmentations_keep_class_and_ignore_labels_aligned(tmp_path, step):
    grey_levels = {0: 90, 1: 150, 2: 230, 3: 30}
    for index in range(12):
        labels = np.zeros((96, 96), np.uint8)
        if index % 4:
            labels[20:44, 20:44], labels[44:68, 20:44], labels[20:68, 44:64] = 1, 2, 3
        image = (
            np.uint8(list(grey_levels.values()))[labels][..., None]
            + make_noise_image(index, 96, 96) // 64
        )
        save_image(tmp_path / f"images/{index}.png", image)
        save_image(tmp_path / f"masks/{index}.png", labels)
    dataset = PolypDataset(tmp_path, classes="a=1,b=2,ignore=3", pipeline=[step | dict(size=64)])
    assert len(dataset.metainfo["palette"]) == 3
    recipe, is_order_preserved = dataset.pipeline.transforms[0], []
    for seed in range(60):
        image, mask = recipe.augment_frame(
            *recipe.load_frame(seed % len(dataset)), np.random.default_rng(seed)
        )
        assert set(np.unique(mask)) <= {0, 1, 2, IGNORE_INDEX}
        if 1 in mask and 2 in mask:
            assert IGNORE_INDEX in mask
            is_order_preserved.append(np.median(image[mask == 1]) < np.median(image[mask == 2]))
    assert len(is_order_preserved) > 30
    assert np.mean(is_order_preserved) > 0.95
