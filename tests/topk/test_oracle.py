"""The oracle notices each kind of wrong answer."""

import math

import pytest
import torch

from .oracle import Framed, verify

LOGITS = torch.tensor([[1.0, 5.0, 5.0, 1.0000001, -math.inf, 9.0]])


@pytest.mark.parametrize(
    ("length", "right", "wrong", "options"),
    [
        pytest.param(5, [2, 1, 3], [2, 1, 0], {}, id="one ulp too low"),
        pytest.param(5, [2, 1], [1, 1], {}, id="a repeat"),
        pytest.param(5, [2], [5], {}, id="outside the row"),
        pytest.param(5, [0, 1, 2, 3, 4], [0, 1, 2, 3, -1], {}, id="minus infinity dropped"),
        pytest.param(2, [1, 0, -1], [1, -1, 0], {}, id="fill before a position"),
        pytest.param(2, [1, 0, -1], [1, 0, 2], {}, id="no fill"),
        pytest.param(5, [1], [2], {"order": "index"}, id="the later of a tie"),
        pytest.param(6, [5, 1, 2], [1, 2, 5], {"order": "value"}, id="another order"),
    ],
)
def test_wrong_selections(length, right, wrong, options):
    verify(LOGITS, torch.tensor([length]), len(right), torch.tensor([right]), **options)
    with pytest.raises(AssertionError):
        verify(LOGITS, torch.tensor([length]), len(wrong), torch.tensor([wrong]), **options)


def test_a_write_between_rows():
    frame = Framed(2, 3, torch.int32, "cpu", offset=1, spare=1)
    frame.view.zero_()
    frame.assert_frame_untouched()
    frame.buffer[4] = 0
    with pytest.raises(AssertionError):
        frame.assert_frame_untouched()
