# A very small ensemble for `enformer demo`. It needs no download.
_base_ = "_base_/segmentation.py"

model = dict(
    encoders=[
        dict(type="TimmEncoder", model_name="test_resnet", pretrained=False),
        dict(type="CBEncoder", widths=(8, 8, 16, 16, 32, 32), groups=4),
    ],
    decode_head=dict(
        channels=16,
        groups=2,
        fusion=dict(type="FusionDecoder", groups=2),
        upsample=1,
        presence_index=2,
        loss_decode=dict(dice_on_empty=False),
    ),
)

input_size = 96

total_batch_size = 8
train_cfg = dict(max_epochs=8)
optim_wrapper = dict(optimizer=dict(lr=3e-3))
default_hooks = dict(logger=dict(interval=100))
