"""Run `enformer test`."""

import sys

from enformer_mm.cli import main

if __name__ == "__main__":
    main(["test", *sys.argv[1:]])
