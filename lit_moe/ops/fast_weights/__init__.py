"""Fast weights: a matrix per head that each token writes to under its key and reads from under its query."""

from lit_moe.ops.fast_weights.feature_maps import DPFP, EluPlusOne, Favor, FeatureMap, SiluL2
from lit_moe.ops.fast_weights.rules import Recalled, delta_rule, sum_rule

__all__ = ["DPFP", "EluPlusOne", "Favor", "FeatureMap", "Recalled", "SiluL2", "delta_rule", "sum_rule"]
