"""Feature maps φ, `[..., d_key]` to `[..., features]`. They compute in, and return, float32 or wider."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lit_moe.errors import UserError, check_range

EPS = 1e-6
# Products of two inputs this large leave room in float32 for whatever they then multiply.
LIMIT = 1e9


def widen(x: Tensor) -> Tensor:
    """Return `x` in float32 or wider, small enough to square."""
    return F.hardtanh(x if x.dtype == torch.float64 else x.float(), -LIMIT, LIMIT)


def sum_to_one(features: Tensor) -> Tensor:
    """Divide features that are never negative by their sum."""
    return features / (features.sum(dim=-1, keepdim=True) + EPS)


class FeatureMap(nn.Module):
    """What the rules need to know of a feature map, beside its `forward`."""

    def size(self, d_key: int) -> int:
        """Return the number of features, or refuse a key size that does not fit."""
        return d_key

    def bounded(self, x: Tensor) -> Tensor:
        """Return features of length 1 at most. With longer ones the delta rule overshoots and can diverge."""
        return self(x)

    def check_summable(self) -> None:
        """Refuse the sum rule if features can be negative."""


class DPFP(FeatureMap):
    """Deterministic parameter-free projection (Schlag et al., 2021): `2 · d_key · nu` sparse features that sum to 1."""

    def __init__(self, nu: int = 1) -> None:
        super().__init__()
        if not isinstance(nu, int) or nu < 1:
            raise UserError(f"nu must be a whole number, 1 or more; got {nu}.")
        self.nu = nu

    def size(self, d_key: int) -> int:
        if self.nu >= 2 * d_key:
            raise UserError(f"nu must be from 1 to {2 * d_key - 1} for keys of size {d_key}; got {self.nu}.")
        return 2 * d_key * self.nu

    def forward(self, x: Tensor) -> Tensor:
        self.size(x.shape[-1])
        x = widen(x)
        x = torch.cat([x, -x], dim=-1).relu()
        products = [x * x.roll(shift, dims=-1) for shift in range(1, self.nu + 1)]
        return sum_to_one(torch.cat(products, dim=-1) if self.nu > 1 else products[0])

    def extra_repr(self) -> str:
        return f"nu={self.nu}"


class EluPlusOne(FeatureMap):
    """elu(x) + 1 (Katharopoulos et al., 2020): `d_key` positive features."""

    def forward(self, x: Tensor) -> Tensor:
        return F.elu(widen(x)) + 1

    def bounded(self, x: Tensor) -> Tensor:
        return sum_to_one(self(x))


class Favor(FeatureMap):
    """FAVOR+ (Choromanski et al., 2021): φ(q) · φ(k) estimates exp(q · k / √d_key).

    Each of `n_features` random directions is used with both signs, so φ has `2 · n_features` entries. The directions
    are drawn once and saved with the weights.
    """

    projection: Tensor

    def __init__(self, d_key: int, n_features: int) -> None:
        super().__init__()
        check_range("d_key", d_key, 1)
        check_range("n_features", n_features, 1)
        # Orthogonal directions with a Gaussian's lengths keep the estimate unbiased and lower its variance.
        blocks = [nn.init.orthogonal_(torch.empty(d_key, d_key)) for _ in range(0, n_features, d_key)]
        lengths = torch.randn(n_features, d_key).norm(dim=-1, keepdim=True)
        directions = torch.cat(blocks)[:n_features] * lengths
        self.register_buffer("projection", torch.cat([directions, -directions]) * d_key**-0.25)

    def size(self, d_key: int) -> int:
        if d_key != self.projection.shape[1]:
            raise UserError(f"This Favor was built for keys of size {self.projection.shape[1]}; got {d_key}.")
        return len(self.projection)

    def _project(self, x: Tensor) -> Tensor:
        with torch.autocast(x.device.type, enabled=False):
            return F.linear(x, self.projection.to(x.dtype))

    def forward(self, x: Tensor) -> Tensor:
        x, d_key = widen(x), x.shape[-1]
        offset = (x * x).sum(dim=-1, keepdim=True) / (2 * math.sqrt(d_key)) + math.log(self.size(d_key)) / 2
        return (self._project(x) - offset).exp()

    def bounded(self, x: Tensor) -> Tensor:
        # The features over their sum: the offset cancels, and nothing underflows.
        return self._project(widen(x)).softmax(dim=-1)


class SiluL2(FeatureMap):
    """SiLU scaled to unit length (Yang et al., 2024): `d_key` features of either sign."""

    def forward(self, x: Tensor) -> Tensor:
        x = F.silu(widen(x))
        return x * ((x * x).sum(dim=-1, keepdim=True) + EPS).rsqrt()

    def check_summable(self) -> None:
        raise UserError(
            "The sum rule is unstable with the silu feature map: its features can be negative, so the normaliser "
            "z · φ(q) can be zero. Use dpfp, elu or favor, or a delta rule."
        )
