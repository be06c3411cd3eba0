"""One module for each callback. `torchitl.lightning` exports them."""
