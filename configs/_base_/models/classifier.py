model = dict(
    type="GastroClassifier",
    data_preprocessor=dict(mean=[0, 0, 0], std=[255, 255, 255], to_rgb=True),
    neck=dict(type="GlobalAveragePooling"),
    # Training sets num_classes from the data's class directories.
    head=dict(
        type="LinearClsHead", num_classes=8, loss=dict(type="CrossEntropyLoss"), cal_acc=True
    ),
)
