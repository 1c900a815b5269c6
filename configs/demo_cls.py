# A very small GastroFuse-Net for `enformer demo`, trained end to end.
_base_ = "gastrofuse.py"

staged = False
model = dict(
    backbone=dict(
        shallow=dict(widths=(8, 16), features=16),
        deep=dict(widths=(8, 16, 32), features=32),
        frozen=False,
    ),
    head=dict(mid_channels=[32], dropout_rate=0.0),
)

input_size = 64
train_dataloader = dict(sampler=dict(repeats=4))

train_cfg = dict(max_epochs=6)
optim_wrapper = dict(optimizer=dict(lr=5e-3))
param_scheduler = [dict(type="OneCycle", by_epoch=False)]
default_hooks = dict(logger=dict(interval=100))
