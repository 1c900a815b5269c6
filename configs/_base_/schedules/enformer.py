total_batch_size = 16
train_cfg = dict(by_epoch=True, max_epochs=200, val_interval=1)
optim_wrapper = dict(
    type="OptimWrapper",
    optimizer=dict(type="AdamW", lr=1e-4, betas=(0.9, 0.99), weight_decay=0.0),
)
param_scheduler = [dict(type="OneCycle", warm_up=0.3, by_epoch=False)]
