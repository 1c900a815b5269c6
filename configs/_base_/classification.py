_base_ = ["models/classifier.py", "datasets/kvasir.py", "schedules/gastrofuse.py", "runtime.py"]
