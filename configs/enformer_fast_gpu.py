# enformer_fast at twice the resolution, longer, and with weight averaging. Not yet measured.
_base_ = "enformer_fast.py"

input_size = 448
model = dict(
    encoders=[
        dict(
            type="TimmEncoder",
            model_name="vit_base_patch14_reg4_dinov2.lvd142m",
            img_size=input_size,
            out_indices=(2, 5, 8, 11),
            frozen=["patch_embed", "pos_embed", "_token", "blocks.0.", "blocks.1."],
            drop_path_rate=0.1,
        ),
        dict(type="TimmEncoder", model_name="resnet50.a1_in1k"),
    ],
    decode_head=dict(
        channels=64,
        groups=8,
        fusion=dict(num_levels=4, groups=8),
        presence_index=3,
    ),
)


total_batch_size = 16
train_cfg = dict(max_epochs=60)
optim_wrapper = dict(paramwise_cfg=dict(custom_keys={"encoders.0": dict(lr_mult=0.015)}))
custom_hooks = [dict(type="EMAHook", momentum=0.002, update_buffers=True)]
