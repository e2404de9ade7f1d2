"""Trains many small models on 1 to 4 real ranks, and leaves what happened in a folder: `scenarios.py FOLDER`."""

import gc
import logging
import os
import random
import sys
import warnings
from collections import defaultdict
from pathlib import Path
from unittest.mock import patch

import torch
import torch.distributed as dist
from lightning import Callback, Trainer, seed_everything
from lightning.pytorch.loggers import Logger

from lit_moe import SwitchLM, TextDataModule, callbacks
from lit_moe.errors import UserError
from lit_moe.models.checkpoint import AtomicCheckpointIO
from lit_moe.ops.dropout import dropout
from lit_moe.parallel import DataParallel, ExpertParallel, FullySharded
from lit_moe.parallel.rendezvous import private_rendezvous
from lit_moe.parallel.shards import first_row, is_sharded, local, whole

GLOBAL_BATCH, SEQ_LEN, CLIP = 12, 16, 0.05
VAL_TOKENS = 7 * SEQ_LEN - 3  # Seven windows, the last one short: some ranks get fewer, and some none.
MODEL = {
    **{"d_model": 32, "n_layers": 2, "n_heads": 2, "d_ff": 24, "n_experts": 12, "mixer": "fast_weights"},
    **{"zero_init": False, "optimizer": "sgd", "warmup_steps": 0},
    **{"balance_loss_weight": 0.1, "z_loss_weight": 0.01},
}
STRATEGIES = {
    "one": lambda: "auto",
    "ddp": DataParallel,
    "fsdp": FullySharded,
    "experts": ExpertParallel,
    "pairs": lambda: ExpertParallel(group_size=2),
}


class Collapse(Callback):
    """Sends every token to expert 0."""

    def on_train_start(self, trainer, model):
        for switch in model.net.switches.values():
            switch.bias[0] = 100


class NumberExperts(Callback):
    """Ends a run with expert i's weights all i, and its optimizer state all i + 100."""

    @torch.no_grad()
    def on_train_end(self, trainer, model):
        for weight in expert_weights(model):
            first = first_row(weight) if is_sharded(weight) else 0
            numbers = torch.arange(first, first + len(local(weight)))[:, None, None]
            local(weight).copy_(numbers)
            local(trainer.optimizers[0].state[weight]["momentum"]).copy_(numbers + 100)


class ThreeAndFour(Callback):
    """Leaves a gradient of 3 in the first expert, 4 in the last, and none elsewhere."""

    def on_before_optimizer_step(self, trainer, model, optimizer):
        optimizer.zero_grad(set_to_none=False)
        local(expert_weights(model)[0].grad)[0, 0, 0] = 3 + trainer.global_rank


class Halfway(Callback):
    """Saves a checkpoint after two steps."""

    def on_train_batch_end(self, trainer, model, *_):
        if trainer.global_step == 2 and trainer.ckpt_path is None:
            trainer.save_checkpoint(Path(trainer.default_root_dir, "halfway.ckpt"))


# Each case's model settings; `trainer`, `data` and `callback` go to those.
CASES = {
    "everything": {"lr": 0.5, "bias_rate": 0.01, "trainer": {"gradient_clip_val": CLIP, "accumulate_grad_batches": 2}},
    "plain": {},
    # Narrow fast-weight heads magnify float32's rounding past 1e-5. A real difference would stay in float64.
    "float64": {"lr": 0.5, "n_heads": 4, "trainer": {"precision": "64-true"}},
    "softmax": {"mixer": "softmax", "shared_experts": 1, "expert_every": 2, "activation": "swiglu"},
    "muon": {"optimizer": "muon", "lr": 0.02, "weight_decay": 0.1, "trainer": {"gradient_clip_val": CLIP}},
    "adamw": {"optimizer": "adamw", "lr": 0.003},
    "averaged": {"average_decay": 0.5},
    "pad": {"overflow": "pad"},
    "top_2": {"top_k": 2, "renormalize": True},
    "recomputed": {"activation_checkpointing": True, "trainer": {"accumulate_grad_batches": 2}},
    "collapsed": {"bias_rate": 0.01, "callback": Collapse},
    "collapsed_pad": {"bias_rate": 0.01, "overflow": "pad", "callback": Collapse},
    "collapsed_bfloat16": {"bias_rate": 0.01, "callback": Collapse, "trainer": {"precision": "bf16-mixed"}},
    "drop": {"overflow": "drop", "capacity_factor": 0.8, "top_k": 2},
    "reroute": {"overflow": "reroute", "capacity_factor": 0.8},
    "bfloat16": {"optimizer": "muon", "lr": 0.02, "trainer": {"precision": "bf16-mixed", "gradient_clip_val": CLIP}},
    "noisy": {"dropout": 0.2, "expert_dropout": 0.2, "router_jitter": 0.1, "activation_checkpointing": True},
    "uneven": {"n_experts": 4, "optimizer": "muon", "lr": 0.02},
    "dense": {"n_experts": 0},
    "carried": {"average_decay": 0.5, "bias_rate": 0.01, "data": {"carry_state": True}, "callback": Halfway},
    "moments": {"optimizer": "muon", "lr": 0.02, "mixer": "softmax", "callback": Halfway},
    "numbered": {"callback": NumberExperts},
    "three_and_four": {"callback": ThreeAndFour, "trainer": {"gradient_clip_val": 1.0}},
    "built_early": {"vocab_size": 9},
}
THREE = ("ddp", "fsdp", "experts")
LAYOUTS = [(strategy, world) for world in (1, 2, 3, 4) for strategy in THREE] + [("pairs", 4)]
EXACT = (
    "plain",
    "float64",
    "softmax",
    "averaged",
    "pad",
    "top_2",
    "recomputed",
    "collapsed",
    "collapsed_pad",
    "built_early",
)
ADAPTIVE = ("muon", "adamw")
PER_DEVICE = ("drop", "reroute", "bfloat16", "collapsed_bfloat16", "noisy")
# Where a run on two ranks was saved, and where it goes on.
MOVES = [
    *[("experts", "one", 1), ("fsdp", "one", 1), ("ddp", "experts", 2), ("experts", "fsdp", 3)],
    *[("fsdp", "pairs", 4), ("experts", "ddp", 4)],
]
NUMBERED = [("one", 1), ("experts", 2), ("fsdp", 2), ("experts", 4), ("pairs", 4)]

# Case, strategy, ranks and, for a run that starts from a checkpoint, the strategy that saved it on two ranks.
RUNS = [
    *[("everything", *layout) for layout in [("one", 1), *LAYOUTS]],
    *[(case, "one", 1) for case in (*EXACT, *ADAPTIVE, "uneven", "dense", "carried", "moments")],
    *[(case, strategy, 2) for case in (*EXACT, *ADAPTIVE, *PER_DEVICE, "carried", "moments") for strategy in THREE],
    *[(case, "pairs", 4) for case in ("plain", "muon", "collapsed")],
    *[("uneven", "fsdp", 3), ("dense", "fsdp", 2), ("three_and_four", "experts", 2), ("numbered", "experts", 2)],
    *[(case, strategy, world, saved) for case in ("carried", "moments") for saved, strategy, world in MOVES],
    *[("numbered", strategy, world, "experts") for strategy, world in NUMBERED],
]


def write_texts(folder):
    """Write `train.txt` and `val.txt`, of nine different characters."""
    text = " ".join(random.Random(0).choices(["the", "hat", "that", "eats", "tea", "no", "one"], k=1500))
    (folder / "train.txt").write_text(text[VAL_TOKENS + 1 :] + "\n")
    (folder / "val.txt").write_text(text[: VAL_TOKENS + 1])


def run_folder(folder, *run):
    return folder / "-".join(map(str, run))


def expert_weights(model):
    return [weight for switch in model.net.switches.values() for weight in switch.experts.parameters()]


class Rows(Logger):
    name, version = "rows", ""

    def __init__(self):
        self.rows = defaultdict(dict)

    def log_hyperparams(self, *_):
        pass

    def log_metrics(self, metrics, step=None):
        self.rows[step] |= metrics


class Witness(callbacks.RouteProbabilityHistogram):
    """Keeps what one rank sees and no logger does."""

    def __init__(self):
        super().__init__()
        self.seen = {}

    def report_usage(self, trainer, model, value):
        self.seen["histogram"] = value

    def on_train_start(self, trainer, model):
        state = trainer.optimizers[0].state
        self.seen["held"] = [local(weight).detach().clone() for weight in expert_weights(model)]
        self.seen["held_state"] = [local(state[w]["momentum"]).clone() for w in expert_weights(model) if w in state]
        self.seen["start"] = {name: whole(value).clone() for name, value in model.state_dict().items()}

    def on_after_backward(self, trainer, model):
        self.seen.setdefault("mask", dropout(torch.ones(256), 0.5, True))

    def on_before_optimizer_step(self, trainer, model, optimizer):
        if "grads" not in self.seen:
            self.seen["grads"] = {name: whole(weight.grad).clone() for name, weight in model.named_parameters()}

    def on_train_batch_end(self, trainer, model, *args):
        self.seen["clipped"] = [local(weight.grad).clone() for weight in expert_weights(model) if model.stepped]


class Wire(Callback):
    """Counts the bytes of tokens that this rank really hands to all-to-all for other ranks, in the last step."""

    def __init__(self):
        self.send, self.bytes, self.last_step = dist.all_to_all_single, 0, 0

    def all_to_all(self, output, rows, receive=None, send=None, group=None):
        if send is not None:
            self.bytes += (sum(send) - send[group.rank()]) * rows.shape[1] * rows.element_size()
        return self.send(output, rows, receive, send, group=group)

    def on_train_batch_end(self, trainer, model, *_):
        if model.stepped:
            self.last_step, self.bytes = self.bytes, 0


def build(folder, case, strategy, world, home):
    """Return a case's trainer, model and data, with every callback."""
    settings = dict(CASES[case])
    options, data, extra = settings.pop("trainer", {}), settings.pop("data", {}), settings.pop("callback", Callback)
    seed_everything(0, verbose=False)
    model = SwitchLM(**MODEL | settings)
    data = TextDataModule(folder / "train.txt", folder / "val.txt", SEQ_LEN, GLOBAL_BATCH // world, **data)
    recorders = [callbacks.Perplexity(), callbacks.ExpertLoad(), callbacks.ParameterCount(), callbacks.Traffic()]
    recorders += [callbacks.Throughput(), callbacks.TextSamples("the", 4)]
    trainer = Trainer(
        **{"accelerator": "cpu", "devices": world, "strategy": STRATEGIES[strategy](), "default_root_dir": home},
        **{"max_steps": 3, "log_every_n_steps": 1, "val_check_interval": 100, "check_val_every_n_epoch": None},
        **{"num_sanity_val_steps": 0, "enable_progress_bar": False, "enable_model_summary": False},
        **options,
        logger=Rows(),
        plugins=AtomicCheckpointIO(),
        callbacks=[Witness(), Wire(), *recorders, extra(), callbacks.Checkpoints(home)],
    )
    return trainer, model, data


def train(folder, case, strategy, world, saved=None):
    home = run_folder(folder, case, strategy, world, *filter(None, [saved]))
    home.mkdir(exist_ok=True)
    trainer, model, data = build(folder, case, strategy, world, home)
    start = saved and run_folder(folder, case, saved, 2) / ("end.ckpt" if case == "numbered" else "halfway.ckpt")
    if saved and case == "numbered":
        trainer.fit_loop.epoch_loop.max_steps += 1
    witness, wire = trainer.callbacks[:2]
    with patch.object(dist, "all_to_all_single", wire.all_to_all), warnings.catch_warnings(record=True) as caught:
        trainer.fit(model, datamodule=data, ckpt_path=start)
    if case == "numbered":
        trainer.save_checkpoint(home / "end.ckpt")
    seen = witness.seen | {"rows": dict(trainer.logger.rows), "wire": wire.last_step}
    seen["samples"] = next(c.rows for c in trainer.callbacks if isinstance(c, callbacks.TextSamples))
    seen["warnings"] = [str(warning.message) for warning in caught]
    if case == "plain" and strategy in ("fsdp", "experts", "pairs"):
        for name, other in [("again", strategy), ("refusal", "ddp")]:
            try:
                (seen[name],) = build(folder, case, other, world, home)[0].validate(model, data, verbose=False)
            except UserError as error:
                seen[name] = str(error)
    if case == "everything":
        trainer, model, data = build(folder, case, strategy, world, home)
        (seen["validated"],) = trainer.validate(model, data, run_folder(folder, case, "ddp", 2) / "last.ckpt", False)
    torch.save(seen, home / f"rank{trainer.global_rank}.pt")


def rank_main(rank, folder, runs):
    os.environ["LOCAL_RANK"] = str(rank)
    for run in runs:
        print(run, file=sys.stderr) if rank == 0 else None
        train(folder, *run)


def main(folder, runs=RUNS):
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    logging.getLogger("lightning.fabric").setLevel(logging.ERROR)
    write_texts(folder)
    gc.freeze()
    # Two ranks go first, since the others read their checkpoints. Forking pays for the imports once.
    for world in (2, 1, 3, 4):
        with private_rendezvous():
            mine = sorted((run for run in runs if run[2] == world), key=lambda run: run[1] != "one")
            torch.multiprocessing.start_processes(rank_main, (folder, mine), world, start_method="fork")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
