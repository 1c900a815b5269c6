_base_ = "../segmentation.py"

model = dict(decode_head=dict(type="LogitsHead"))
