# EnFormer without the fusion decoder.
_base_ = "enformer.py"

model = dict(decode_head=dict(in_index=[8, 9], fusion=None))
