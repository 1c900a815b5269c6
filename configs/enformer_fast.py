_base_ = "_base_/segmentation.py"

input_size = 224
model = dict(
    encoders=[
        dict(
            type="TimmEncoder",
            model_name="vit_small_patch14_reg4_dinov2.lvd142m",
            img_size=input_size,
            out_indices=(5, 8, 11),
            frozen=["patch_embed", "pos_embed", "_token", *[f"blocks.{i}." for i in range(4)]],
        ),
        dict(type="TimmEncoder", model_name="resnet18.a1_in1k", out_indices=(1, 2, 3)),
    ],
    decode_head=dict(
        channels=24,
        groups=4,
        fusion=dict(type="FusionDecoder", num_levels=3, groups=4),
        upsample=1,
        presence_index=2,
        false_alarm_cost=0.25,
        loss_decode=dict(dice_on_empty=False, entropy_on_empty=False, entropy_share=0.15),
    ),
)

train_dataloader = dict(
    dataset=dict(
        pipeline=[
            dict(
                type="ProcedureFrames", size=None, remove_prob=0.08, paste_prob=0.5, border_prob=0.3
            ),
            dict(type="PackSegInputs"),
        ],
    )
)
val_evaluator = dict(calibrate=True)

total_batch_size = 8
precision = "mixed"
train_cfg = dict(max_epochs=48, val_interval=4)
# Until the learning rate is low, the score swings with the false alarms on a video or two.
best_after = 0.8
optim_wrapper = dict(
    optimizer=dict(lr=1e-3, weight_decay=0.01),
    paramwise_cfg=dict(
        custom_keys={"encoders.0": dict(lr_mult=0.02), "encoders.1": dict(lr_mult=0.4)}
    ),
    clip_grad=dict(max_norm=1.0),
)
param_scheduler = [dict(type="OneCycle", warm_up=0.1, by_epoch=False)]
