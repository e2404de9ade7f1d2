"""Which floating-point type to compute in."""

import torch
from torch import Tensor

PRECISIONS = ("32-true", "bf16-mixed", "16-mixed", "64-true")


def autocast(x: Tensor) -> Tensor:
    """Return `x` in the type that a matrix product would use here."""
    device = x.device.type
    return x.to(torch.get_autocast_dtype(device)) if torch.is_autocast_enabled(device) else x


def has_native_bfloat16(device_type: str) -> bool:
    """Say whether the hardware multiplies in bfloat16. Emulated, it is slower than float32."""
    if device_type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    features = torch.cpu.get_capabilities() if device_type == "cpu" and torch.backends.mkldnn.is_available() else {}
    return any(features.get(name) for name in ("avx512_bf16", "amx_bf16", "sve_bf16"))
