import torch

from cloud_agents.engine.muon import Muon


def test_it_moves_matrices_as_torchs_own_muon_does():
    generator = torch.Generator().manual_seed(0)
    shapes = {"wide": (16, 48), "twin": (16, 48), "tall": (48, 16)}
    ours = {name: torch.zeros(shape) for name, shape in shapes.items()}
    theirs = {name: tensor.clone() for name, tensor in ours.items()}
    options = {"momentum": 0.5, "nesterov": False, "adjust_lr_fn": "match_rms_adamw"}
    muon, peer = Muon(ours, 0.5, 0.5), torch.optim.Muon(theirs.values(), 0.1, 0.5, **options)
    for _ in range(3):
        for tensor in theirs.values():
            tensor.grad = torch.randn(tensor.shape, generator=generator)
        muon.step({name: tensor.grad for name, tensor in theirs.items()}, 0.1)
        peer.step()
    # torch's works in bfloat16.
    assert all((ours[name] - theirs[name]).norm() < 0.03 * theirs[name].norm() for name in shapes)
