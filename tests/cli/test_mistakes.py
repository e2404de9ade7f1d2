import shlex
from pathlib import Path

import pytest
import torch

from lit_moe.cli import main

FILES = {
    "tabs.yaml": b"model:\n\td_model: 32\n",
    "typo.yaml": b"modle:\n  d_model: 32\n",
    "inner.yaml": b"model:\n  dmodel: 32\n",
    "flat.yaml": b"d_model: 32\n",
    "list.yaml": b"- model\n",
    "latin.yaml": "wandb:\n  name: café\n".encode("latin-1"),
    "empty.txt": b"",
    "short.txt": b"too short",
    "latin.txt": "café ".encode("latin-1") * 100,
    "other.txt": "the café. ".encode() * 100,
    "notes.ckpt": b"not a checkpoint",
}
# TINY stands for the flags of a tiny run, RUN for a finished one, and CKPT for its last checkpoint.
MISTAKES = {
    "train": "not a command",
    "fit switch": "--config switch",
    "fit --config": "--config needs a value",
    "fit --config swich": "The presets are",
    "fit --config tabs.yaml": "tabs.yaml is not valid YAML: line 2",
    "fit --config typo.yaml": "Did you mean model.d_model?",
    "fit --config inner.yaml": "Did you mean model.d_model?",
    "fit --config flat.yaml": "Did you mean model.d_model?",
    "fit --config list.yaml": "must hold sections",
    "fit --config latin.yaml": "save it as UTF-8",
    "fit --d_model 32": "Did you mean model.d_model?",
    "fit --model.dmodel 32": "Did you mean model.d_model?",
    "fit --model.d_model": "needs a value",
    "fit --model.d_model wide": "model.d_model must be a whole number; got wide",
    "fit --model.d_model 30": "d_model (30) must be divisible by n_heads",
    "fit --model.n_layers 0": "n_layers must be",
    "fit --model.lr fast": "model.lr must be a finite number",
    "fit --model.zero_init maybe": "true or false",
    "fit --model.capacity_factor nan": "capacity_factor must be",
    "fit --model.capacity_factor 0": "capacity_factor must be",
    "fit --model.top_k 5": "top_k must be from 1 to 4",
    "fit --model.overflow spill": "none, drop, reroute, pad",
    "fit --model.nu 2": "nu has no effect",
    "fit --config fast_weights --model.nu 500": "nu must be from 1",
    "fit --config fast_weights --model.rule sum --model.feature_map silu": "unstable",
    "fit --model Mixtral": "name or import path of a class",
    "fit --data.seq_len 0": "seq_len must be 1 or more",
    "fit --data.batchsize 4": "Did you mean data.batch_size?",
    "fit --data.corpus absent.txt": "absent.txt",
    "fit --data.corpus empty.txt": "empty.txt",
    "fit --data.corpus short.txt": "training needs 129 tokens",
    "fit --data.corpus latin.txt": "encoding",
    "fit TINY --samples.prompt É": "'É'",
    "fit TINY --model.d_model 1048576": "GB of memory",
    "fit TINY --data.batch_size 1000000000": "Lower batch_size",
    "fit TINY --trainer.devices 100000": "Use fewer devices",
    "fit TINY --run_dir RUN": "already holds a run",
    "fit TINY --run_dir empty.txt": "Choose another --run_dir",
    "fit TINY --wandb.mode offline --wandb.project a/b": "Invalid project name",
    "fit --trainer.max_step 3": "Did you mean trainer.max_steps?",
    "fit --trainer.max_steps 0": "max_steps must be 1 or more",
    "fit --trainer.precision 8": "bf16-mixed",
    "fit --trainer.precision bf16-true": "use bf16-mixed",
    "fit --trainer.strategy fsdp": "presets fsdp and expert_parallel",
    "fit --trainer.accelerator abacus": "abacus",
    "fit --trainer.default_root_dir here": "use --run_dir",
    "fit --trainer.overfit_batches 1": "use a short --data.corpus",
    "fit --trainer.limit_train_batches 0": "use validate",
    "fit --config retrieval_update --trainer.max_epochs 2": "has no epochs",
    "fit TINY --trainer.callbacks+=LearningRateMonitor --trainer.logger false": "no logger",
    "fit --seed_everything -1": "seed_everything must be",
    "fit --wandb.mode on": "offline, online, disabled",
    "fit --wandb.tags a": "a list",
    "fit --ckpt_path CKPT --model.n_heads 4": "n_heads cannot change",
    "fit --ckpt_path CKPT --config fast_weights": "mixer cannot change",
    "fit --ckpt_path CKPT --model.optimizer sgd": "--init_from",
    "fit --ckpt_path CKPT --seed_everything 7": "keeps its seed",
    "fit --ckpt_path CKPT --init_from CKPT": "not both",
    "validate": "needs a checkpoint",
    "validate --ckpt_path RUN": "checkpoints/best.ckpt",
    "validate --ckpt_path notes.ckpt": "notes.ckpt is truncated, or is not a checkpoint",
    "validate --ckpt_path CKPT --data.corpus other.txt": "'é'",
    "validate --ckpt_path CKPT --data.tokenizer some/other": "tokenizer cannot change",
    "generate": "--ckpt_path",
    "generate --ckpt_path CKPT --prompt Zebra": "'Z'",
    "generate --ckpt_path CKPT --prompt the cat": "unrecognized arguments: cat",
    "generate --ckpt_path CKPT --temperature -1": "temperature must be",
    "generate --ckpt_path CKPT --top_p 90": "top_p must be from 0 to 1",
    "generate --ckpt_path CKPT --n_samples 0": "n_samples must be",
}
if not torch.cuda.is_available():
    MISTAKES["fit --trainer.accelerator gpu"] = "gpu"


@pytest.mark.parametrize(("line", "expected"), MISTAKES.items(), ids=MISTAKES)
def test_a_mistake_gets_a_short_message_and_leaves_nothing_behind(line, expected, flags, finished, capsys):
    for name, content in FILES.items():
        Path(name).write_bytes(content)
    stand_ins = {"TINY": flags, "RUN": [str(finished)], "CKPT": [str(finished / "checkpoints/last.ckpt")]}
    with pytest.raises(SystemExit) as stop:
        main([arg for word in shlex.split(line) for arg in stand_ins.get(word, [word])])
    message = capsys.readouterr().err
    assert stop.value.code == 2
    assert expected in message
    assert len(message.splitlines()) <= 2
    assert len(message) < 450
    assert not list(Path().glob("runs/*"))
