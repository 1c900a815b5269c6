_base_ = "_base_/classification.py"

model = dict(backbone=dict(type="ShallowCNN"))
