"""The `torchitl` command, for a checkout in which it is not installed.

python scripts/train.py fit --config configs/mee.yaml --trainer.max_epochs 5
"""

from torchitl.cli import main

if __name__ == "__main__":
    main()
