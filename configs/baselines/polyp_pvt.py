_base_ = "pranet.py"

model = dict(
    encoders=[dict(type="TimmEncoder", model_name="pvt_v2_b2.in1k", drop_path_rate=0.1)],
    decode_head=dict(type="PolypPVTHead"),
)

train_cfg = dict(max_epochs=100)
optim_wrapper = dict(optimizer=dict(type="AdamW", weight_decay=1e-4))
