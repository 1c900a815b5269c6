_base_ = "_base_/segmentation.py"

model = dict(
    encoders=[
        dict(type="TimmEncoder", model_name="coat_lite_medium_384.in1k"),
        dict(type="CBEncoder"),
    ],
)
