_base_ = "../_base_/models/smp.py"

model = dict(
    encoders=[dict(type="SmpNetwork", architecture="DeepLabV3Plus", model_name="resnet50.tv_in1k")]
)
