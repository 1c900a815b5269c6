runner_type = "EnformerRunner"
randomness = dict(seed=0)
precision = "auto"
env_cfg = dict(cudnn_benchmark=True)
default_hooks = dict(logger=dict(type="LoggerHook", interval=10))
val_cfg = dict()
test_cfg = dict()
