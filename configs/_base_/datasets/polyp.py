custom_imports = dict(imports=["enformer_mm.seg"])
default_scope = "mmseg"

input_size = 352  # Pipeline steps with size=None take this.
test_pipeline = [
    dict(type="LoadImageFromFile", imdecode_backend="enformer"),
    dict(type="ResizeFrame", size=None),
    dict(type="LoadAnnotations"),
    dict(type="PackSegInputs"),
]

train_dataloader = dict(
    dataset=dict(
        type="PolypDataset",
        data_root="data/polyp",
        split="train",
        pipeline=[dict(type="EnFormerFrames", size=None), dict(type="PackSegInputs")],
    ),
)
val_dataloader = dict(
    sampler=dict(type="DefaultSampler", shuffle=False),
    dataset=dict(type="PolypDataset", data_root="data/polyp", split="val", pipeline=test_pipeline),
)
test_dataloader = dict(
    batch_size=1,
    sampler=dict(type="DefaultSampler", shuffle=False),
    dataset=dict(type="PolypDataset", data_root="data/polyp", split="test", pipeline=test_pipeline),
)

val_evaluator = dict(type="PolypMetric", quick=True)
test_evaluator = dict(type="PolypMetric")
best_metric = "polyp/score"

tta_model = dict(type="SegFlipTTA")
tta_pipeline = test_pipeline
visualizer = dict(type="SegLocalVisualizer", vis_backends=[dict(type="LocalVisBackend")])
