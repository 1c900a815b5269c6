_base_ = "../_base_/segmentation.py"

model = dict(
    encoders=[
        dict(
            type="TimmEncoder",
            model_name="deit_small_patch16_224.fb_in1k",
            img_size=_base_.input_size,
            out_indices=[-1],
        ),
        dict(type="TimmEncoder", model_name="resnet34.tv_in1k", out_indices=(1, 2, 3)),
    ],
    decode_head=dict(
        fusion=dict(type="BiFusion"),
        upsample=1,
        loss_decode=dict(type="StructureLoss"),
    ),
)
