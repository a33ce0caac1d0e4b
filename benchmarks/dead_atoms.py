"""Compare winner-take-all variants that prevent dead atoms, on demonstrations with one mode per atom.

python benchmarks/dead_atoms.py
"""

import math

import numpy as np
import torch as th

from sb3_rvs import AtomsOfBehavior

N_MODES, N_DIMENSIONS, N_UPDATES, SEEDS = 8, 16, 1500, range(100, 105)


def compute_annealed_weights(errors, progress):
    """Return a softmin of ``errors``, whose temperature decays to 0 at ``progress=0.5``."""
    return (-errors / max(1 - 2 * progress, 1e-6)).softmax(dim=1)


def compute_evolving_weights(errors, progress):
    """Return uniform weights over the k lowest ``errors``, where k decays to 1 at ``progress=0.5``."""
    count = max(1, math.ceil(N_MODES * (1 - 2 * progress)))
    return th.zeros_like(errors).scatter_(1, errors.topk(count, largest=False).indices, 1 / count)


VARIANTS = {
    "None": (0, None),
    "Relaxed": (0.05, None),
    "Annealed": (0, compute_annealed_weights),
    "Evolving": (0, compute_evolving_weights),
}


def run_trial(relaxation, weight_fn, distance, seed):
    """Return the fraction of modes within an RMS distance of 0.4 of an atom, and the number of dead atoms."""
    rng = np.random.default_rng(seed)
    modes, slopes = rng.normal(size=(N_MODES, N_DIMENSIONS)), 2 * rng.normal(size=(4, N_DIMENSIONS))
    observations = rng.normal(size=(5000, 4))
    actions = observations @ slopes + rng.choice(modes, 5000) + 0.05 * rng.normal(size=(5000, N_DIMENSIONS))
    log = {"observations": observations, "actions": actions, "timeouts": np.arange(5000) % 50 == 49}
    settings = {"horizon": 1, "relaxation": relaxation, "distance": distance, "policy_kwargs": {"net_arch": [64]}}
    model = AtomsOfBehavior("MlpPolicy", None, log, n_atoms=N_MODES, seed=seed, **settings)
    if weight_fn:
        model.policy.head.compute_atom_weights = lambda errors, _: weight_fn(errors, model.num_timesteps / N_UPDATES)
    model.learn(N_UPDATES, log_interval=None)

    atoms = model.predict_atoms(observations[:500])[0][:, :, 0] - (observations[:500] @ slopes)[:, None]
    distances = np.sqrt(np.square(atoms[:, :, None] - modes).mean(axis=3))  # (observation, atom, mode)
    return (distances.min(axis=1) < 0.4).mean(), N_MODES - len(np.unique(distances.argmin(axis=1)))


if __name__ == "__main__":
    print(
        "| Variant | Modes covered, L1 | Dead atoms, L1 | Modes covered, L2 | Dead atoms, L2 |\n|---|---|---|---|---|"
    )
    for name, variant in VARIANTS.items():
        means = [np.mean([run_trial(*variant, distance, seed) for seed in SEEDS], axis=0) for distance in ("l1", "l2")]
        print(f"| {name} |", *(f"{coverage:.0%} | {dead_count:.1f} |" for coverage, dead_count in means), flush=True)
