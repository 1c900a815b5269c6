custom_imports = dict(imports=["enformer_mm.cls"])
default_scope = "mmpretrain"

input_size = 256  # Pipeline steps with size=None take this.
test_pipeline = [
    dict(type="LoadImageFromFile", imdecode_backend="enformer"),
    dict(type="ResizeFrame", size=None),
    dict(type="PackInputs"),
]

train_dataloader = dict(
    sampler=dict(repeats=8),
    dataset=dict(
        type="KvasirDataset",
        data_root="data/kvasir",
        split="train",
        pipeline=[dict(type="GastroFuseFrames", size=None), dict(type="PackInputs")],
    ),
)
val_dataloader = dict(
    batch_size=16,
    sampler=dict(type="DefaultSampler", shuffle=False),
    dataset=dict(
        type="KvasirDataset", data_root="data/kvasir", split="val", pipeline=test_pipeline
    ),
)
test_dataloader = dict(
    batch_size=16,
    sampler=dict(type="DefaultSampler", shuffle=False),
    dataset=dict(
        type="KvasirDataset", data_root="data/kvasir", split="test", pipeline=test_pipeline
    ),
)

val_evaluator = dict(type="GastroMetric", quick=True)
test_evaluator = dict(type="GastroMetric")
best_metric = "gastro/accuracy"

tta_model = dict(type="ClsFlipTTA")
visualizer = dict(type="UniversalVisualizer", vis_backends=[dict(type="LocalVisBackend")])
