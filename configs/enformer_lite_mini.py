_base_ = "_base_/segmentation.py"

model = dict(
    encoders=[dict(type="TimmEncoder", model_name="coat_lite_mini.in1k"), dict(type="CBEncoder")],
)
