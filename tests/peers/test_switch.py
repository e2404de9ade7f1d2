import pytest
import torch

from benchmarks.switch import hugging_face_twin, labml_twin, output
from lit_moe.nn import SwitchFeedForward

pytestmark = pytest.mark.peer


def compare(ours, theirs, stacked_gradients):
    x, grad = torch.randn(3, 17, 16, requires_grad=True), torch.randn(3, 17, 16)
    results = []
    for layer in (ours, theirs):
        y = output(layer, x)
        x.grad = None
        y.backward(grad)
        results.append([y, x.grad])
    torch.testing.assert_close(*results)
    torch.testing.assert_close([parameter.grad for parameter in ours.parameters()], stacked_gradients(theirs))


def stack(experts, name):
    return torch.stack([expert.get_submodule(name).weight.grad for expert in experts])


@pytest.mark.parametrize("scale_by_gate", [True, False])
def test_outputs_and_gradients_match_labml(scale_by_gate):
    pytest.importorskip("labml_nn")
    theirs = labml_twin(ours := SwitchFeedForward(16, 24, 4, scale_by_gate=scale_by_gate))
    theirs.is_scale_prob = scale_by_gate
    compare(ours, theirs, lambda t: [t.switch.weight.grad, stack(t.experts, "layer1"), stack(t.experts, "layer2")])


def test_pass_through_matches_labml_when_its_random_drops_cannot_matter():
    pytest.importorskip("labml_nn")
    ours = SwitchFeedForward(16, 24, 4, capacity_factor=1, overflow="drop", priority="random", pass_through=True)
    theirs, x = labml_twin(ours), torch.randn(16).expand(2, 4, 16).contiguous()  # Eight copies of one token.
    theirs.drop_tokens = True
    torch.testing.assert_close(*(output(layer, x).flatten(0, 1).sort(dim=0).values for layer in (ours, theirs)))


def test_outputs_and_gradients_match_the_switch_layer_of_transformers():
    pytest.importorskip("transformers")
    theirs = hugging_face_twin(ours := SwitchFeedForward(16, 24, 4))
    experts = theirs.experts.values()
    compare(ours, theirs, lambda t: [t.router.classifier.weight.grad, stack(experts, "wi"), stack(experts, "wo")])


def test_top_2_matches_mixtral():
    mixtral = pytest.importorskip("transformers.models.mixtral.modeling_mixtral")
    ours = SwitchFeedForward(16, 24, 5, top_k=2, renormalize=True, activation="swiglu")
    config = mixtral.MixtralConfig(hidden_size=16, intermediate_size=24, num_local_experts=5, num_experts_per_tok=2)
    config._experts_implementation = "eager"
    theirs = mixtral.MixtralSparseMoeBlock(config)
    names = ["gate.weight", "experts.gate_up_proj", "experts.down_proj"]
    theirs.load_state_dict(dict(zip(names, ours.parameters(), strict=True)))
    compare(ours, theirs, lambda t: [t.get_parameter(name).grad for name in names])
