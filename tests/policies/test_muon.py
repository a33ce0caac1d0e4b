"""Muon, compared with torch.optim.Muon and torch.optim.AdamW."""

import pytest
import torch as th

from sb3_rvs.policies.muon import Muon


@pytest.mark.parametrize("has_bfloat16", [False, True])
def test_steps_match_torch_optimizers(has_bfloat16, monkeypatch):
    monkeypatch.setattr("sb3_rvs.policies.muon.has_fast_bfloat16", lambda device: has_bfloat16)
    th.manual_seed(0)
    initial_values = [th.randn(shape) for shape in ((16, 8), (16, 8), (8, 24), (8, 8), (5,))]
    parameters, reference_parameters = (
        [th.nn.Parameter(values.clone()) for values in initial_values] for _ in range(2)
    )
    settings = {"lr": 0.05, "weight_decay": 0.1}
    optimizers = [
        Muon([{"params": parameters[:3], "hidden_matrices": True}, {"params": parameters[3:]}], **settings),
        th.optim.Muon(reference_parameters[:3], adjust_lr_fn="match_rms_adamw", **settings),
        th.optim.AdamW(reference_parameters[3:], **settings),
    ]
    for _ in range(4):
        for parameter, reference in zip(parameters, reference_parameters, strict=True):
            parameter.grad = th.randn_like(parameter)
            reference.grad = parameter.grad.clone()
        for optimizer in optimizers:
            optimizer.step()
    for initial, parameter, reference in zip(initial_values, parameters, reference_parameters, strict=True):
        assert (parameter - reference).norm() < 0.05 * (reference - initial).norm()
    assert th.allclose(parameters[3], reference_parameters[3], atol=1e-6)
