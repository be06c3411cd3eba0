"""Modules that 0.1.0 pickled, each with its inputs and its value there."""

from pathlib import Path

import pytest
import torch

import torchitl

STORED = Path(__file__).parent / "stored" / "information-0.1.0.pt"


def test_they_keep_their_rule_and_value_and_no_longer_shrink_features():
    cases = torch.load(STORED, weights_only=False)
    assert [loss.sigma for loss, _, _ in cases[:4]] == ["median"] * 4
    for loss, inputs, expected in cases:
        scale = torch.ones((), requires_grad=True)
        value = loss(*(scale * each for each in inputs))
        value.backward()
        assert value.item() == pytest.approx(expected, abs=1e-5)
        slope = 3 if isinstance(loss, torchitl.EntropyLoss) else 0
        assert scale.grad == pytest.approx(slope, abs=1e-5)
