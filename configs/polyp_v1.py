# The second stage of polyp-v1, which starts from a run of enformer_fast: see docs/polyp-v1.md.
_base_ = "enformer_fast.py"

input_size = 256
model = dict(
    decode_head=dict(
        sampler=dict(type="LesionWeights"),
        # The map learns on polyp-free frames too, or it outlines folds and stool beside a polyp.
        loss_decode=dict(entropy_on_empty=True, entropy_share=0.3),
    )
)

train_dataloader = dict(
    dataset=dict(
        split_seed=4,  # Another split trains on most of what the first stage held out.
        polyp_free_repeats=2,
        pipeline=[
            dict(
                type="ProcedureFrames",
                size=None,
                remove_prob=0.08,
                paste_prob=0.2,
                border_prob=0.35,
                small_prob=0.25,
                mosaic_prob=0.35,
                camouflage_prob=0.2,
                close_prob=0.05,
                debris_prob=0.15,
                equipment_prob=0.25,
            ),
            dict(type="PackSegInputs"),
        ],
    )
)
val_dataloader = dict(dataset=dict(split_seed=4))
test_dataloader = dict(dataset=dict(split_seed=4))
# Chosen on the development sets: it drops specks, and anything stricter loses polyps.
val_evaluator = dict(calibrate=False, threshold=0.5, min_area=0.001, min_confidence=0.0)

train_cfg = dict(max_epochs=10)
best_after = 1.0  # Too few images are new to both stages to choose by, so the last epoch is kept.
optim_wrapper = dict(paramwise_cfg=dict(custom_keys={"encoders.0": dict(lr_mult=0.03)}))
param_scheduler = [dict(type="OneCycle", warm_up=0.05, by_epoch=False)]
custom_hooks = [dict(type="EMAHook", momentum=0.005, interval=4, update_buffers=True)]
