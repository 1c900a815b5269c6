_base_ = ["models/segmentor.py", "datasets/polyp.py", "schedules/enformer.py", "runtime.py"]
