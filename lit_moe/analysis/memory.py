"""What fast-weight layers write, hold and read on a short text: a string, or an array of token ids."""

from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from lit_moe.analysis.plots import Analysis, heat, lines, tidy
from lit_moe.analysis.probe import encode, infer, labels
from lit_moe.errors import UserError, check_range
from lit_moe.models import LanguageModel
from lit_moe.ops import delta_rule, sum_rule

MAX_CHARACTERS = 512


def _mixer_inputs(model: LanguageModel, text: Any) -> tuple[list[tuple[Any, Tensor]], list[str]]:
    """Return each layer's mixer with its input, `[1, time, d_model]`, and the tokens' labels."""
    if model.arch.mixer != "fast_weights":
        raise UserError("This model has no fast weights. Try the fast_weights or hybrid preset.")
    tokens, seen = encode(model, text, MAX_CHARACTERS), []
    blocks: Any = model.net.blocks
    with ExitStack() as hooks:
        for block in blocks:
            hooks.enter_context(
                block.mixer.register_forward_pre_hook(lambda mixer, args: seen.append((mixer, args[0])))
            )
        infer(model, tokens[None])
    return seen, labels(model, tokens)


@torch.no_grad()
def write_strength(model: LanguageModel, text: Any) -> Analysis:
    """`beta` for each layer, head and token: the step size of its write."""
    layers, names = _mixer_inputs(model, text)
    if model.arch.rule == "sum":
        raise UserError("The sum rule has no write strength: it adds every value in full.")
    beta = torch.stack([mixer.project(x).beta[0].T for mixer, x in layers]).cpu()
    table = tidy({"layer": range(len(beta)), "head": range(beta.shape[1]), "position": range(len(names))}, beta=beta)
    table["text"] = [names[position] for position in table["position"]]
    caption = "How hard each token pulls the memory towards its own value; at 0 it writes nothing."
    return Analysis("Write strength", caption, table, heat("position", "head", "beta", "layer", names, vmax=1))


@torch.no_grad()
def state_norm(model: LanguageModel, text: Any) -> Analysis:
    """The Frobenius `norm` of each head's fast weights after each token."""
    (layers, names), norms = _mixer_inputs(model, text), []
    for mixer, x in layers:
        state = None
        for token in x.split(1, dim=1):
            state = mixer(token, state).state
            norms.append(state[0, ..., : mixer.d_head].norm(dim=(1, 2)))  # Without the sum rule's normaliser.
    index = {"layer": range(len(layers)), "position": range(len(names)), "head": range(model.arch.n_heads)}
    caption = (
        f"A memory that levels off is overwriting as fast as it writes. Training windows had {model.window} tokens."
    )
    draw = lines("position", "norm", "head", "layer")
    return Analysis("State norm", caption, tidy(index, norm=torch.stack(norms).cpu()), draw)


@torch.no_grad()
def implicit_attention(model: LanguageModel, text: Any, layer: int = 0) -> Analysis:
    """Each head's matrix of `weight`s A, for which the layer's rule returns y = A v."""
    check_range("layer", layer, 0, model.arch.n_layers - 1)
    layers, names = _mixer_inputs(model, text)
    mixer, x = layers[layer]
    q, k, _, beta, log_decay = mixer.project(x)
    # Every rule is linear in its values, so on one-hot values it returns its own weights.
    one_hot = torch.eye(len(names), device=x.device)[None, :, None].expand(-1, -1, mixer.n_heads, -1)
    if beta is None:
        weights = sum_rule(q, k, one_hot, mixer.feature_map, backend="chunked").y
    else:
        weights = delta_rule(q, k, one_hot, beta, mixer.feature_map, backend="chunked", log_decay=log_decay).y
    index = {"head": range(mixer.n_heads), "query": range(len(names)), "key": range(len(names))}
    table = tidy(index, weight=weights[0].transpose(0, 1).cpu())
    caption = "How much of each earlier value a token reads. The delta rule's weights can be negative: it erases."
    return Analysis(
        f"Implicit attention in layer {layer}", caption, table, heat("key", "query", "weight", "head", names)
    )
