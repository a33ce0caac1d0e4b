"""Stitching: a graph of landmarks in the data, which replaces a distant goal by a waypoint."""

from collections.abc import Sequence

import numpy as np
import torch as th
from gymnasium import spaces
from torch import nn

from sb3_rvs.buffers.base import OfflineBuffer
from sb3_rvs.buffers.goal import GoalRelabelingBuffer, get_achieved_goals
from sb3_rvs.buffers.tensors import gather
from sb3_rvs.common.checks import check_count, check_range
from sb3_rvs.common.shortest_paths import find_shortest_paths
from sb3_rvs.common.trees import Tree
from sb3_rvs.networks.normalizer import Normalizer

# Landmarks are chosen among this many states, and the typical distance of a goal is measured on as many samples.
SAMPLE_COUNT = 100_000
CHUNK_SIZE = 8192
MAX_LANDMARKS = 4096
# An edge that no logged step took costs this many times its length, so a path uses it only if there is no other.
MISSING_EDGE_COST = 1000.0


class Waypoints(nn.Module):
    """Holds, for each pair of landmarks, the waypoint between them. Distances are between standardized goals.

    Each logged state belongs to its nearest landmark. A step from one landmark's states to another's is a directed
    edge, whichever episode took it, so a shortest path joins segments of many episodes.

    :param n_landmarks: Must be high enough that no landmark covers both sides of a wall.
    :param reach: How far along the path the waypoint lies, in median distances of the goals in training.
    :param goal_columns: As for :class:`GoalRelabelingBuffer`.
    """

    landmarks: th.Tensor
    table: th.Tensor
    fitted_reach: th.Tensor

    def __init__(
        self, space: spaces.Space | None, n_landmarks: int, reach: float, goal_columns: Sequence[int] | None
    ) -> None:
        super().__init__()
        if not isinstance(space, spaces.Box) or len(space.shape) != 1:
            raise ValueError(f"Stitching needs goals that are vectors, not {space}. goal_columns can choose some.")
        count = int(check_range(check_count(n_landmarks, "n_landmarks"), "n_landmarks", 2, MAX_LANDMARKS))
        self.reach, self.goal_columns = check_range(reach, "waypoint_reach", 0, np.inf), goal_columns
        self.scale = Normalizer(*space.shape)
        self.register_buffer("landmarks", th.zeros(count, *space.shape))
        self.register_buffer("table", th.zeros((count, count), dtype=th.int16))
        self.register_buffer("fitted_reach", th.tensor(self.reach, dtype=th.float64))

    def fit(self, buffer: OfflineBuffer) -> None:
        """Build the graph of the data in ``buffer``."""
        assert isinstance(buffer, GoalRelabelingBuffer)
        goals, generator = buffer.outcomes, th.Generator(buffer.device).manual_seed(0)
        self.scale.fit([goals])
        candidates = self.scale(gather(goals, buffer.sample_integers(len(goals), SAMPLE_COUNT, generator)))
        self.landmarks.copy_(_sample_farthest_points(candidates, len(self.landmarks)))

        # Preallocated: small results kept between large temporaries fragment the heap, which then grows per chunk.
        assignments = th.empty(len(goals), dtype=th.int64, device=buffer.device)
        for chunk, output in zip(goals.split(CHUNK_SIZE), assignments.split(CHUNK_SIZE), strict=True):
            output.copy_(self._find_nearest(chunk.to(buffer.device)))
        rows = th.arange(buffer.size(), device=buffer.device) + buffer.step_episodes
        is_edge = th.zeros_like(self.table, dtype=th.bool)
        is_edge[assignments[rows], assignments[rows + 1]] = True
        distances = th.cdist(self.landmarks, self.landmarks, compute_mode="donot_use_mm_for_euclid_dist")
        _, successors = find_shortest_paths(th.where(is_edge, distances, MISSING_EDGE_COST * distances).cpu().numpy())

        steps, later = buffer.sample_indices(SAMPLE_COUNT, generator)
        offsets = self.scale(gather(goals, later)) - self.scale(gather(goals, rows[steps]))
        typical = offsets.norm(dim=1).median().item()
        self.table.copy_(th.from_numpy(_find_waypoints(successors, distances.cpu().numpy(), self.reach * typical)))
        self.fitted_reach.fill_(self.reach)

    def _find_nearest(self, goals: th.Tensor) -> th.Tensor:
        return (self.scale(goals) @ self.landmarks.T - self.landmarks.square().sum(dim=1) / 2).argmax(dim=1)

    def forward(self, observations: Tree, goals: th.Tensor) -> th.Tensor:
        """Return each observation's goal if that is within reach, and otherwise a landmark on the path to it."""
        starts, ends = map(self._find_nearest, (get_achieved_goals(observations, self.goal_columns), goals))
        indices = self.table[starts, ends].long()
        waypoints = self.scale.unnormalize(self.landmarks[indices])
        return th.where((indices == ends)[:, None], goals.to(waypoints.dtype), waypoints)


def _sample_farthest_points(points: th.Tensor, count: int) -> th.Tensor:
    """Return ``count`` points, each the farthest from the earlier ones. This also covers rarely visited regions."""
    chosen, distances = points[:1].repeat(count, 1), th.full_like(points[:, 0], th.inf)  # preallocated, as in fit
    for index in range(1, count):
        distances.clamp_(max=(points - chosen[index - 1]).square_().sum(dim=1))
        chosen[index] = points[distances.argmax()]
    return chosen


def _find_waypoints(successors: np.ndarray, distances: np.ndarray, reach: float) -> np.ndarray:
    """Return, for each pair of nodes, the first node at least ``reach`` along their path, or else its end."""
    starts, ends = np.indices(successors.shape)
    nodes, lengths = successors, distances[starts, successors]
    for _ in successors:  # no path has more edges
        if not (is_active := (lengths < reach) & (nodes != ends)).any():
            break
        next_nodes = np.where(is_active, successors[nodes, ends], nodes)
        nodes, lengths = next_nodes, lengths + distances[nodes, next_nodes]
    return nodes
