"""The entry point of `python -m enformer_mm`."""

from enformer_mm.cli import main

if __name__ == "__main__":
    main()
