"""What every layer that looks back in time returns."""

from typing import NamedTuple

from torch import Tensor


class Mixed(NamedTuple):
    """A mixer's `output`, `[batch, time, d_model]`, and the `state`, batch first, that continues the sequence."""

    output: Tensor
    state: Tensor
