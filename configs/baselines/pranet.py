_base_ = "../_base_/segmentation.py"

model = dict(
    data_preprocessor=dict(type="MultiScalePreProcessor", scales=(0.75, 1, 1.25)),
    encoders=[dict(type="TimmEncoder", model_name="res2net50d.in1k", out_indices=(2, 3, 4))],
    decode_head=dict(type="PraNetHead", loss_decode=dict(type="StructureLoss")),
)

_base_.train_dataloader.dataset.pipeline[0].prob = 0
train_dataloader = dict(sampler=dict(repeats=3))  # The authors take a step at each scale.
train_cfg = dict(max_epochs=20)
optim_wrapper = dict(
    optimizer=dict(_delete_=True, type="Adam", lr=1e-4),
    clip_grad=dict(type="value", clip_value=0.5),
)
param_scheduler = None
