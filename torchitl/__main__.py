"""`python -m torchitl`."""

from torchitl.cli import main

if __name__ == "__main__":
    main()
