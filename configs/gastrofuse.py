_base_ = "_base_/classification.py"

# Three runs: each branch, then this classifier over both.
staged = True
model = dict(
    backbone=dict(
        type="GastroFuseNet",
        shallow=dict(type="ShallowCNN"),
        deep=dict(type="DeepCNN"),
        frozen=True,
    ),
    head=dict(type="StackedLinearClsHead", mid_channels=[128], dropout_rate=0.25),
)
