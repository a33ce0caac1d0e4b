"""The d3rlpy worker, which learning.py starts with the interpreter of d3rlpy's virtual environment.

It reads a step count per line from stdin, trains for that many steps, and then writes an empty line to stdout.
"""

import dataclasses
import sys
from contextlib import redirect_stdout

import numpy as np

# d3rlpy's name for each learner, and the settings that match the computation per step of sb3_rvs.
LEARNERS = {
    "BC": ("BC", {}),
    "OfflineTD3": ("TD3", {}),
    "TD3BC": ("TD3PlusBC", {}),
    "CRR": ("CRR", {"n_critics": 2, "n_action_samples": 10, "target_update_type": "soft"}),
    "CQL": ("CQL", {"n_action_samples": 3, "alpha_learning_rate": 0.0}),
    "IQL": ("IQL", {}),
    "ReBRAC": ("ReBRAC", {}),
}

original_stdout = sys.stdout
with redirect_stdout(sys.stderr):  # d3rlpy logs to the standard output
    import d3rlpy
    import torch

    arrays, (width, batch_size, threads) = np.load(sys.argv[1]), map(int, sys.argv[4:])
    torch.set_num_threads(threads)
    d3rlpy.seed(0)
    fields = ("observations", "actions", "rewards", "terminals", "timeouts")
    dataset = d3rlpy.dataset.MDPDataset(*(arrays[name] for name in fields))
    name, settings = LEARNERS[sys.argv[2]]
    config = getattr(d3rlpy.algos, f"{name}Config")
    shared = {"encoder_factory": d3rlpy.models.VectorEncoderFactory([width, width]), "learning_rate": 1e-3}
    matched = {
        field.name: value
        for field in dataclasses.fields(config)
        for suffix, value in shared.items()
        if field.name.endswith(suffix)
    }
    scaler = d3rlpy.preprocessing.StandardObservationScaler()
    device = f"{sys.argv[3]}:0"
    model = config(batch_size=batch_size, observation_scaler=scaler, **matched | settings).create(device)
    for n_steps in map(int, sys.stdin):
        model.fit(dataset, n_steps, n_steps, show_progress=False, logger_adapter=d3rlpy.logging.NoopAdapterFactory())
        print(file=original_stdout, flush=True)
