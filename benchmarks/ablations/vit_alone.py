_base_ = "../../configs/enformer_fast.py"

_base_.model.encoders[0].strides = (4, 8, 16)
model = dict(encoders=_base_.model.encoders[:1])
