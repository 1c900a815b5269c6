_base_ = "../../configs/enformer_fast.py"

model = dict(encoders=_base_.model.encoders[1:])
optim_wrapper = dict(paramwise_cfg=dict(custom_keys={"encoders.0": dict(lr_mult=0.4)}))
