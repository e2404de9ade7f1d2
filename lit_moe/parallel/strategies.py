"""The strategies that copy or shard a model, and a check on Lightning's own."""

import warnings
from collections.abc import Callable, Mapping
from datetime import timedelta
from functools import cached_property
from typing import Any, Literal

import torch
import torch.distributed as dist
from lightning import Trainer
from lightning.pytorch.strategies import DDPStrategy, DeepSpeedStrategy, SingleDeviceStrategy
from lightning_utilities import apply_to_collection
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.optim import Optimizer
lazy from torch.distributed.fsdp import fully_shard
lazy from torch.distributed.tensor import DTensor, Shard

from lit_moe.errors import UserError, check_range
from lit_moe.nn import Architecture, Experts, Transformer
from lit_moe.ops.precision import PRECISIONS
from lit_moe.parallel.scheduling import claim_core
from lit_moe.parallel.shards import first_row, is_sharded, local, whole
lazy from lit_moe.parallel.experts import ShardedExperts

USE_INSTEAD = "Use ddp, or one of the presets fsdp and expert_parallel (lit_moe.parallel.FullySharded, ExpertParallel)."
NOT_SHARDABLE = "Sharding is for language models: use ddp."


class DataParallel(DDPStrategy):
    """Lightning's DDP, with one copy of the gradients fewer and with CPU ranks kept on their own cores.

    Args:
        start_method: How ranks are started: popen for scripts and the command line, fork for notebooks.
        timeout_seconds: How long a rank waits for the others before the job ends with an error.
    """

    def __init__(self, start_method: Literal["popen", "spawn", "fork"] = "popen", timeout_seconds: int = 1800) -> None:
        timeout = timedelta(seconds=timeout_seconds)
        super().__init__(start_method=start_method, timeout=timeout, gradient_as_bucket_view=True)
        self.timeout_seconds = timeout_seconds
        self._release_core: Callable[[], None] | None = None

    def setup_environment(self) -> None:
        if self.root_device.type == "cpu":
            self._release_core = claim_core(self.local_rank, self.num_processes)
        super().setup_environment()

    def teardown(self) -> None:
        if self._release_core:
            self._release_core()
        super().teardown()


class Sharded(DataParallel):
    """A strategy whose ranks hold parts of the weights, and whose checkpoint is one ordinary file."""

    def check(self, arch: Architecture, world_size: int) -> None:
        """Refuse a model that cannot be split this way."""

    def shard(self, net: Transformer) -> None:
        """Split the network in place. Experts that are still on the meta device are made a rank's share at a time."""
        raise NotImplementedError

    def setup(self, trainer: Trainer) -> None:
        assert self.model is not None
        sharded = [name for name, parameter in self.model.named_parameters() if is_sharded(parameter)]
        if not sharded:
            raise UserError(NOT_SHARDABLE)
        self.model.sharded_as = _layout(self)  # type: ignore[assignment]
        nn.parallel.DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(self.model, sharded)
        trainer.validate_loop.inference_mode = False  # DTensors do not work under it.
        super().setup(trainer)

    def teardown(self) -> None:
        if self._start_method != "popen":
            # Next, Lightning sends the state dict home to the process that started the ranks, whose model is whole.
            assert self.lightning_module is not None
            self.lightning_module.register_state_dict_post_hook(lambda _, state, *__: state.update(self._gather(state)))
        super().teardown()

    def lightning_module_state_dict(self) -> dict[str, Any]:
        return self._gather(super().lightning_module_state_dict())

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        return self._gather(super().optimizer_state(optimizer))

    def _gather(self, state: Mapping[str, Any]) -> Any:
        def gather(tensor: Tensor) -> Tensor | None:
            joined = whole(tensor)
            return joined.cpu() if self.is_global_zero else None

        return apply_to_collection(state, Tensor, gather)


class FullySharded(Sharded):
    """FSDP2: every weight, gradient and optimizer state is split, and a block's weights are joined while it runs."""

    def shard(self, net: Transformer) -> None:
        # A block's router scores and state are views, but nothing writes to them.
        warnings.filterwarnings("ignore", message=r"FSDP2-wrapped module \(FSDP(Block|Transformer)\) returned a view")
        mesh = init_device_mesh(self.root_device.type, (self.world_size,))
        for switch in net.switches.values():
            fully_shard(switch.experts, mesh=mesh)
            if switch.experts.up.is_meta:
                _initialize(switch.experts.to_empty(device=self.root_device))
        for module in (*net.blocks, net):
            fully_shard(module, mesh=mesh, reshard_after_forward=True)
        for buffer in net.buffers():
            dist.broadcast(buffer, src=0)

    def configure_ddp(self) -> None:
        """FSDP averages the gradients itself."""


class ExpertParallel(Sharded):
    """Each rank holds only its own experts, and tokens travel to them. The other weights are replicated, as in DDP.

    Args:
        group_size: Ranks that share one copy of the experts. By default, all of them.
    """

    def __init__(self, group_size: int | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self._group_size = group_size

    @property
    def group_size(self) -> int:
        """Ranks that share one copy of the experts."""
        return self.world_size if self._group_size is None else self._group_size

    @cached_property
    def mesh(self) -> DeviceMesh:
        """The ranks, with each group in a row. Every rank must first ask for it at the same point."""
        shape = self.world_size // self.group_size, self.group_size
        return init_device_mesh(self.root_device.type, shape, mesh_dim_names=("replicas", "experts"))

    def check(self, arch: Architecture, world_size: int) -> None:
        check_range("group_size", self.group_size, 1, world_size)
        if not arch.n_experts:
            raise UserError("expert_parallel needs a model with experts: set n_experts, or use ddp or fsdp.")
        if world_size % self.group_size:
            raise UserError(f"group_size ({self.group_size}) must divide the number of devices ({world_size}).")
        if arch.n_experts % self.group_size:
            raise UserError(
                f"{arch.n_experts} experts do not divide among {self.group_size} ranks: "
                "change n_experts, the number of devices or the strategy's group_size."
            )

    def shard(self, net: Transformer) -> None:
        group = self.mesh["experts"]
        for switch in net.switches.values():
            blank = switch.experts.up.is_meta
            for name, weight in list(switch.experts.named_parameters()):
                part = weight.data.chunk(self.group_size)[group.get_local_rank()]
                part = (
                    torch.empty_like(part, device=self.root_device) if blank else part.to(self.root_device, copy=True)
                )
                # Copies of an expert must start equal even if the ranks were seeded differently.
                if not blank:
                    dist.broadcast(part, group=self.mesh.get_group("replicas"), group_src=0)
                setattr(switch.experts, name, nn.Parameter(DTensor.from_local(part, group, [Shard(0)])))
            if blank:
                _initialize(switch.experts)
            switch.experts = ShardedExperts(switch.experts, group.get_group())

    def optimizer_step(self, optimizer: Optimizer, closure: Callable[[], Any], model: Any = None, **kwargs: Any) -> Any:
        def closure_then_average() -> Any:
            loss = closure()
            # An expert's gradient is already the sum over its group's tokens; DDP takes the mean for the rest.
            for parameter in (parameter for group in optimizer.param_groups for parameter in group["params"]):
                if is_sharded(parameter):
                    grad = local(parameter.grad).div_(self.world_size)
                    if self.group_size < self.world_size:
                        dist.all_reduce(grad, group=self.mesh.get_group("replicas"))
            return loss

        return super().optimizer_step(optimizer, closure_then_average, model, **kwargs)


@torch.no_grad()
def _initialize(experts: Experts) -> None:
    experts.initialize(local(experts.up), local(experts.down), first_row(experts.up))


def _layout(strategy: Any) -> tuple[type, int | None]:
    return type(strategy), getattr(strategy, "group_size", None)


def check_strategy(trainer: Trainer, arch: Architecture | None = None) -> None:
    """Refuse a strategy or precision that would train a different model than one device does.

    `arch` is that of a language model, and None for any other.
    """
    strategy = trainer.strategy
    if not isinstance(strategy, SingleDeviceStrategy | DDPStrategy) or isinstance(strategy, DeepSpeedStrategy):
        raise UserError(f"{type(strategy).__name__} does not give the same result as one device. {USE_INSTEAD}")
    if getattr(trainer.lightning_module, "sharded_as", _layout(strategy)) != _layout(strategy):
        raise UserError("Another strategy has sharded this model. Go on with that one, or from a checkpoint.")
    if trainer.precision not in PRECISIONS:
        raise UserError(f"precision {trainer.precision} would round the weights and the router: use bf16-mixed.")
    if isinstance(strategy, DataParallel):
        check_range("timeout_seconds", strategy.timeout_seconds, 1)
    if isinstance(strategy, Sharded):
        if arch is None:
            raise UserError(NOT_SHARDABLE)
        if trainer.precision == "16-mixed":
            raise UserError("16-mixed's loss scale would differ between the ranks of a sharded model: use bf16-mixed.")
        strategy.check(arch, trainer.world_size)
