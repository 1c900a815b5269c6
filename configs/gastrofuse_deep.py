_base_ = "_base_/classification.py"

model = dict(backbone=dict(type="DeepCNN"), head=dict(in_channels=256))
