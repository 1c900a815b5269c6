# Of the Lite sizes, Small did best on the paper's unseen data.
_base_ = "enformer_lite_small.py"
