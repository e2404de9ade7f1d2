"""Trains from a process that is already warm, as a notebook's is, and saves what comes back to it."""

import logging
import os
import warnings

import torch
from lightning import Trainer, seed_everything

from lit_moe import FastWeightsLM, TextDataModule, callbacks
from lit_moe.parallel import ExpertParallel, FullySharded, private_rendezvous

STRATEGIES = {
    "one": "auto",
    "ddp_notebook": "ddp_notebook",
    "ddp_spawn": "ddp_spawn",
    "fsdp_fork": FullySharded(start_method="fork"),
    "experts_fork": ExpertParallel(start_method="fork"),
}


def train(name):
    devices = 1 if name == "one" else 2
    seed_everything(0, verbose=False)
    # Large enough for torch to share its work between threads, which is what hangs after a fork.
    model = FastWeightsLM(d_model=64, n_layers=1, n_experts=4, zero_init=False, optimizer="sgd", warmup_steps=0)
    data = TextDataModule("train.txt", "val.txt", seq_len=32, batch_size=64 // devices)
    trainer = Trainer(
        **{"accelerator": "cpu", "devices": devices, "strategy": STRATEGIES[name], "max_steps": 2, "logger": False},
        **{"enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False},
        callbacks=[callbacks.Perplexity(), callbacks.ExpertLoad()],
        val_check_interval=2,
    )
    with private_rendezvous(trainer):
        trainer.fit(model, data)
    return {
        "weights": model.state_dict(),
        "sample": model.generate("the", 8, temperature=0),
        "perplexity": float(trainer.callback_metrics["val/perplexity"]),
        "window": model.window,
    }


if __name__ == "__main__":
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    warnings.simplefilter("error", UserWarning)
    os.environ["OMP_NUM_THREADS"] = "2"  # Lightning then leaves the ranks' thread count as it finds it.
    torch.set_num_threads(2)
    torch.save({name: train(name) for name in STRATEGIES}, "results.pt")
