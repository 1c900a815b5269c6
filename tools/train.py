"""Run `enformer train`."""

import sys

from enformer_mm.cli import main

if __name__ == "__main__":
    main(["train", *sys.argv[1:]])
