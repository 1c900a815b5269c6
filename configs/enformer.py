_base_ = "_base_/segmentation.py"

model = dict(
    encoders=[dict(type="TimmEncoder", model_name="pvt_v2_b3.in1k"), dict(type="CBEncoder")],
    decoders=[dict(type="PLDPlus"), dict(type="CBDecoder")],
    # Four levels of each encoder, then the two decoders' outputs.
    decode_head=dict(num_decoded=2),
)
