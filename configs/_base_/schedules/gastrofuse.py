total_batch_size = 32
train_cfg = dict(by_epoch=True, max_epochs=50, val_interval=1)
optim_wrapper = dict(type="OptimWrapper", optimizer=dict(type="Adam", lr=1e-3))
