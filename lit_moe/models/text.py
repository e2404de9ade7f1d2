"""A transformer with its vocabulary: building it, saving and restoring it, and writing text with it."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor

from lit_moe.data import Tokenizer
from lit_moe.errors import UserError, check_range
from lit_moe.models.base import Module
from lit_moe.models.sampling import Sampler
from lit_moe.nn import Architecture, Output, State, Transformer
from lit_moe.parallel import Sharded
from lit_moe.parallel.shards import is_sharded, split_like

# Saved weights mean something else, or do not fit, under another value of these.
FIXED = (
    *("d_model", "n_layers", "n_heads", "d_ff", "mixer", "activation", "conv_width", "alibi", "induction_heads"),
    *("feature_map", "nu", "rule", "head_norm", "n_experts", "expert_every", "shared_experts"),
)


class TextModel(Module):
    """The half of a language model that does not train.

    Given no vocabulary, it waits for the data module's and builds its network in `configure_model`, so that a
    strategy can give each rank only its share.

    Attributes:
        net: The transformer, once it is built.
        tokenizer: The vocabulary.
        window: The length of the windows that it was trained on, which is how far softmax attention looks back.
    """

    data_kind = "TextDataModule"
    taken_from_data = ("vocab_size",)
    net: Transformer

    def __init__(self, arch: Architecture, vocab_size: int | None, tokenizer: Tokenizer | None) -> None:
        super().__init__()
        self.arch, self.tokenizer, self.window = arch, tokenizer, 256
        self._initial_weights: Mapping[str, Tensor] | None = None
        self.register_state_dict_post_hook(_describe)
        if vocab_size := tokenizer.vocab_size if tokenizer else vocab_size:
            self._build(vocab_size)
        else:
            self.outline(vocab_size=1)  # Impossible settings are refused now, not when training starts.

    def forward(self, tokens: Tensor, state: State | None = None) -> Output:
        """Predict the token after each of `[batch, time]`, continuing from `state`."""
        if not self.built:
            raise UserError("This model has no vocabulary yet: fit it first, or pass it a tokenizer or vocab_size.")
        return self.net(tokens, state)

    def generate(
        self,
        prompt: str = "",
        max_new_tokens: int = 200,
        temperature: float = 0.8,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
        n_samples: int | None = None,
        compiled: bool = True,
    ) -> Any:
        """Return `prompt` and its continuation as a string or, given `n_samples`, a list of that many.

        `lit_moe.models.Sampler` describes the other arguments.
        """
        sampler = Sampler(temperature, top_k, top_p, seed, compiled)
        rows = 1 if n_samples is None else n_samples
        steps = [torch.empty(max(rows, 0), 0).long(), *self._sample(prompt, max_new_tokens, sampler, rows)]
        samples = [prompt + self._vocabulary.decode(row) for row in torch.cat(steps, dim=1)]
        return samples[0] if n_samples is None else samples

    def stream(self, prompt: str = "", max_new_tokens: int = 200, **sampling: Any) -> Iterator[str]:
        """Yield the continuation of `prompt` piece by piece, as it is made. `sampling` is as in `generate`."""
        return self._vocabulary.stream(map(int, self._sample(prompt, max_new_tokens, Sampler(**sampling), 1)))

    def _sample(self, prompt: str, count: int, sampler: Sampler, rows: int) -> Iterator[Tensor]:
        check_range("max_new_tokens", count, 0)
        check_range("n_samples", rows, 1, 4096)
        tokens = self._vocabulary.encode(prompt)
        if not len(tokens):
            tokens = self._start_of_line()

        def draw() -> Iterator[Tensor]:
            with self.evaluating():
                yield from sampler.tokens(self.net, tokens.expand(rows, -1), count)

        return draw()

    def _start_of_line(self) -> Tensor:
        try:
            tokens = self._vocabulary.encode("\n")
        except UserError:
            tokens = torch.empty(0)
        return tokens if len(tokens) else torch.zeros(1, dtype=torch.int64)

    @property
    def _vocabulary(self) -> Tokenizer:
        if self.tokenizer is None or not self.built:
            raise UserError("This model has no tokenizer yet: fit it on a TextDataModule, or pass it one.")
        return self.tokenizer

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Switch to evaluation mode for a while."""
        training = self.net.training
        self.net.eval()
        try:
            yield
        finally:
            self.net.train(training)

    @property
    def built(self) -> bool:
        """Whether the network exists yet."""
        return "net" in self._modules

    def outline(self, vocab_size: int) -> Transformer:
        """Return the network on the meta device, where it has shapes and takes no memory."""
        with torch.random.fork_rng(devices=[]), torch.device("meta"):
            return Transformer(self.arch, vocab_size)

    def set_window(self, window: int) -> None:
        """Set how far softmax attention looks back."""
        self.window = window
        if self.built:
            self.net.set_window(window)

    def _build(self, vocab_size: int, expert_device: str | None = None) -> None:
        check_range("vocab_size", vocab_size, 1)
        self.net = Transformer(self.arch, vocab_size, expert_device)
        self.hparams["vocab_size"] = vocab_size
        self.set_window(self.window)

    def configure_model(self) -> None:
        if self._trainer is None:
            return
        self.tokenizer = self.tokenizer or getattr(self.trainer.datamodule, "tokenizer", None)  # type: ignore[attr-defined]
        strategy = self.trainer.strategy
        if not self.built:
            if self.tokenizer is None:
                raise UserError("The model needs a vocabulary: fit it on a TextDataModule, or pass it vocab_size.")
            with torch.random.fork_rng(devices=[]):
                torch.default_generator.manual_seed(strategy.broadcast(int(torch.randint(2**62, ()))))
                self._build(self.tokenizer.vocab_size, "meta" if isinstance(strategy, Sharded) else None)
        if self.tokenizer and self.tokenizer.vocab_size > self.hparams["vocab_size"]:
            sizes = f"vocab_size is {self.hparams['vocab_size']}, but the data has {self.tokenizer.vocab_size} tokens"
            raise UserError(f"{sizes}. Leave vocab_size out, and the model will follow the data.")
        if isinstance(strategy, Sharded) and not any(map(is_sharded, self.parameters())):
            strategy.shard(self.net)
        if self._initial_weights is not None:
            self.load_state_dict(self._initial_weights)
            self._initial_weights = None

    def start_from(self, checkpoint: Mapping[str, Any]) -> None:
        """Take a checkpoint's vocabulary now, and its weights when the network is built."""
        self.adopt(checkpoint)
        self._initial_weights = checkpoint["state_dict"]

    def adopt(self, checkpoint: Mapping[str, Any]) -> None:
        """Take a checkpoint's vocabulary and window, refusing it if its weights are for another shape of model."""
        saved = asdict(Architecture()) | checkpoint["hyper_parameters"]
        for name in FIXED:
            if (ours := getattr(self.arch, name)) != saved[name]:
                raise UserError(f"{name} cannot change: the checkpoint's weights are for {saved[name]}, not {ours}.")
        if bool(self.arch.bias_rate) != bool(saved["bias_rate"]):
            raise UserError("bias_rate cannot change from or to 0: the selection bias is part of the weights.")
        self._take_description(checkpoint["lit_moe"])

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        checkpoint["lit_moe"] |= self._description()

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        self.adopt(checkpoint)
        if self.built and (size := checkpoint["hyper_parameters"]["vocab_size"]) != self.hparams["vocab_size"]:
            raise UserError(
                f"The checkpoint's vocabulary has {size} tokens, and this model's {self.hparams['vocab_size']}. "
                "Open it with lit_moe.load, which keeps the vocabulary."
            )

    def _description(self) -> dict[str, Any]:
        return {"tokenizer": self.tokenizer and self.tokenizer.state(), "window": self.window}

    def _take_description(self, description: Mapping[str, Any]) -> None:
        if description["tokenizer"] is not None:
            self.tokenizer = Tokenizer.from_state(description["tokenizer"])
        self.set_window(description["window"])

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False) -> Any:
        """Load whole weights, of which a sharded model takes its share."""
        if description := getattr(state_dict, "_metadata", {}).get("", {}).get("lit_moe"):
            self._take_description(description)
        if not self.built:
            self._build(len(state_dict["net.embedding.weight"]))
        ours = self.state_dict()
        if strict and {n: w.shape for n, w in ours.items()} != {n: w.shape for n, w in state_dict.items()}:
            raise UserError("The weights do not fit the model: the checkpoint is damaged, or is of another model.")
        shares = {name: split_like(value, ours.get(name)) for name, value in state_dict.items()}
        return super().load_state_dict(shares, strict, assign)


def _describe(model: TextModel, state_dict: dict[str, Any], prefix: str, metadata: dict[str, Any]) -> None:
    # After ddp_spawn or ddp_notebook, a state dict is all that comes back to the process that made the model.
    metadata["lit_moe"] = model._description()
