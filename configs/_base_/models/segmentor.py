model = dict(
    type="EnsembleSegmentor",
    data_preprocessor=dict(
        type="SegDataPreProcessor",
        mean=[123.675, 116.28, 103.53],
        std=[58.395, 57.12, 57.375],
        bgr_to_rgb=True,
        size_divisor=32,
    ),
    decode_head=dict(type="FusionDecoderHead", num_classes=2, loss_decode=dict(type="DiceBCELoss")),
    test_cfg=dict(mode="whole"),
)
