import copy

import pytest
import torch
from helpers import transformer

from lit_moe.models.optimizer import Optimizer
from lit_moe.models.recipe import Recipe


def train(pairs, steps=3):
    """Step each (network, optimizer) on the same random gradients."""
    for step in range(steps):
        for net, optimizer in pairs:
            torch.manual_seed(step)
            for parameter in net.parameters():
                parameter.grad = torch.randn_like(parameter)
            optimizer.step()


@pytest.mark.parametrize(
    ("name", "theirs"),
    [
        ("adamw", lambda p: torch.optim.AdamW(p, 0.01, (0.8, 0.9), weight_decay=0)),
        ("sgd", lambda p: torch.optim.SGD(p, 0.01, momentum=0.7)),
    ],
)
def test_adamw_and_sgd_match_torch(name, theirs):
    twin = copy.deepcopy(net := transformer())
    recipe = Recipe(optimizer=name, lr=0.01, beta1=0.8, beta2=0.9, momentum=0.7, weight_decay=0)
    train([(net, Optimizer(net, recipe)), (twin, theirs(twin.parameters()))])
    torch.testing.assert_close(net.state_dict(), twin.state_dict())


def test_muon_updates_each_stacked_expert_as_torch_would_a_lone_matrix():
    net = transformer()
    ours = Optimizer(net, Recipe(lr=0.1, momentum=0.9, weight_decay=0.2, muon_steps=5))
    hidden = ours.param_groups[0]["params"]

    def matrices(tensors):
        return [matrix for tensor in tensors for matrix in tensor.detach().view(-1, *tensor.shape[-2:])]

    alone = [matrix.clone().requires_grad_() for matrix in matrices(hidden)]
    start = [matrix.detach().clone() for matrix in alone]
    theirs = torch.optim.Muon(alone, lr=0.1, momentum=0.9, weight_decay=0.2)
    for _ in range(3):
        for parameter in hidden:
            parameter.grad = torch.randn_like(parameter)
        for matrix, grad in zip(alone, matrices(parameter.grad for parameter in hidden), strict=True):
            matrix.grad = grad.clone()
        ours.step()
        theirs.step()
    assert len(alone) == 2 * (2 + 2 * 4)
    for result, expected, before in zip(matrices(hidden), alone, start, strict=True):
        assert (result - expected).norm() < 0.02 * (expected - before).norm()  # torch orthogonalises in bfloat16.


def test_the_average_takes_the_weights_place_only_when_adopted():
    net = transformer()
    optimizer = Optimizer(net, Recipe(average_decay=0.6))
    for step, value in enumerate([1.0, 3.0, 7.0], start=1):
        net.head.weight.data.fill_(value)
        optimizer.average(step, adopt=step == 3)
        assert net.head.weight[0, 0].item() == pytest.approx(value if step < 3 else 0.6 * 2 + 0.4 * 7)


def test_the_linear_schedule_warms_up_holds_and_ends_at_the_last_step():
    recipe = Recipe(lr=1, warmup_steps=2, decay_share=0.5, final_lr_ratio=0)
    assert [recipe.rate(step, 8, 16) for step in range(1, 10)] == [0.5, 1, 1, 1, 1, 0.75, 0.5, 0.25, 0]


def test_noam_peaks_at_the_end_of_its_warm_up():
    recipe = Recipe(lr=1, schedule="noam", warmup_steps=100)
    assert [recipe.rate(step, 10, 25) for step in (50, 100, 400)] == pytest.approx([0.01, 0.02, 0.01])
