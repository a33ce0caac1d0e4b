"""The flow matching decoder: a velocity field that transports Gaussian noise to action chunks."""

from collections.abc import Sequence

import torch as th
from torch import nn

from sb3_rvs.buffers.batches import Loss
from sb3_rvs.common.checks import check_count
from sb3_rvs.networks.atoms_head import ChunkDecoder, compute_relative_distances
from sb3_rvs.networks.mlp import ActivationFactory, Noise, init_orthogonal, make_residual_mlp

# The flow's time enters the network as itself, and as cos(k * pi * time) for k from 1 to this number.
TIME_FREQUENCY_COUNT = 7
# The standard deviation of the kernel that ranks the candidates, as a fraction of their mean distance.
KERNEL_WIDTH = 0.5
# The standard deviation of the fixed noise. Each chunk then ends near the center of a mode, without the demonstrations'
# own imprecision.
FIXED_NOISE_STD = 0.2


class FlowHead(ChunkDecoder):
    """Integrates a learned velocity from noise at time 0 to a chunk at time 1. See :class:`FlowMatching`."""

    fixed_noise: th.Tensor
    frequencies: th.Tensor

    def __init__(
        self,
        feature_dim: int,
        chunk_size: int,
        n_flow_steps: int,
        n_candidates: int,
        net_arch: Sequence[int],
        activation_fn: ActivationFactory,
        dropout: float,
    ) -> None:
        super().__init__()
        self.n_flow_steps, self.noise = check_count(n_flow_steps, "n_flow_steps"), Noise()
        input_dim = feature_dim + chunk_size + 1 + TIME_FREQUENCY_COUNT
        self.mlp, hidden_dim = make_residual_mlp(input_dim, net_arch, activation_fn, dropout)
        self.linear = init_orthogonal(nn.Linear(hidden_dim, chunk_size), gain=0.2)
        noise = th.randn(check_count(n_candidates, "n_candidates"), chunk_size)
        self.register_buffer("fixed_noise", FIXED_NOISE_STD * noise)
        self.register_buffer("frequencies", th.pi * th.arange(1.0, TIME_FREQUENCY_COUNT + 1), persistent=False)

    def denoise(self, features: th.Tensor, chunks: th.Tensor, times: th.Tensor) -> th.Tensor:
        """Return the expected end of the flow through ``chunks``. ``times`` has the shape (B, 1).

        The velocity is ``(result - chunks) / (1 - times)``. A narrow network that predicted it directly would have to
        carry the noise to its output, and would leave some of it in the actions.
        """
        gains = times / (times.square() + (1 - times).square())  # the best linear estimate, which is 0 for pure noise
        return self.linear(self.mlp(th.cat([features, gains * chunks, times, (times * self.frequencies).cos()], dim=1)))

    def compute_loss(self, features: th.Tensor, targets: th.Tensor, weights: th.Tensor) -> Loss:
        """Return the squared error of :meth:`denoise` at a random point of the line from noise to the target."""
        noise, times = self.noise(targets.shape), (self.noise.uniform(targets[:, :1].shape) + 1) / 2
        estimates = self.denoise(features, th.lerp(noise, targets, times), times)
        return ((estimates - targets).square() * weights).sum() / len(targets), {}

    def integrate(self, features: th.Tensor, noise: th.Tensor) -> th.Tensor:
        """Take Euler steps from ``noise`` of shape (B, candidate, chunk_size), and return chunks of that shape."""
        features, chunks = features[:, None].expand(-1, noise.shape[1], -1).flatten(0, 1), noise.flatten(0, 1)
        for step in range(self.n_flow_steps):
            times = th.full_like(chunks[:, :1], step / self.n_flow_steps)
            chunks = chunks + (self.denoise(features, chunks, times) - chunks) / (self.n_flow_steps - step)
        return chunks.view(-1, *noise.shape[1:])

    def forward(self, features: th.Tensor) -> tuple[th.Tensor, th.Tensor]:
        """Return the chunks of ``fixed_noise``, with probabilities in proportion to a kernel density estimate.

        A start at zero noise would be simpler, but it can end between two modes.
        """
        chunks = self.integrate(features, self.fixed_noise.repeat(features.shape[0], 1, 1))
        distances = compute_relative_distances(chunks, th.full_like(chunks[:, :, 0], 1 / len(self.fixed_noise)))
        densities = (-0.5 * (distances / KERNEL_WIDTH).square()).exp().sum(dim=2)
        return chunks, densities / densities.sum(dim=1, keepdim=True)

    def sample(self, features: th.Tensor) -> th.Tensor:
        noise = th.randn(len(features), 1, self.fixed_noise.shape[1], device=features.device)
        return self.integrate(features, noise)[:, 0]
