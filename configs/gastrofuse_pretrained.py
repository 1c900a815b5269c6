# For little data: an ImageNet ResNet-18 as the deep branch, trained end to end.
_base_ = "gastrofuse.py"

staged = False
model = dict(
    data_preprocessor=dict(mean=[123.675, 116.28, 103.53], std=[58.395, 57.12, 57.375]),
    backbone=dict(
        deep=dict(type="TimmEncoder", model_name="resnet18.a1_in1k", out_indices=[-1]), frozen=False
    ),
)

train_dataloader = dict(sampler=dict(repeats=1))
train_cfg = dict(max_epochs=30)
optim_wrapper = dict(optimizer=dict(type="AdamW", lr=1e-3, weight_decay=0.01))
param_scheduler = [dict(type="OneCycle", by_epoch=False)]
