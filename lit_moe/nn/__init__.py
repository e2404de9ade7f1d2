"""Plain torch layers, to lift into any model."""

from lit_moe.nn.architecture import Architecture
from lit_moe.nn.attention import SoftmaxAttention
from lit_moe.nn.block import Block
from lit_moe.nn.fast_weights import FastWeightAttention
from lit_moe.nn.feed_forward import Experts, FeedForward
from lit_moe.nn.switch import SwitchFeedForward
from lit_moe.nn.transformer import Output, State, Transformer

__all__ = [
    "Architecture",
    "Block",
    "Experts",
    "FastWeightAttention",
    "FeedForward",
    "Output",
    "SoftmaxAttention",
    "State",
    "SwitchFeedForward",
    "Transformer",
]
