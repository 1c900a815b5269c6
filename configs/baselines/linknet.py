_base_ = "../_base_/models/smp.py"

model = dict(
    encoders=[dict(type="SmpNetwork", architecture="Linknet", model_name="resnet50.tv_in1k")]
)
