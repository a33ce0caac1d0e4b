"""Stochastic decision problems, each with the mediocre operators who write its log, and a good rule for reference."""

from functools import cache
from importlib.metadata import distribution

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Problem(gym.Env):
    """The observation is the whole state. A subclass defines the transitions and two rules."""

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = self.sample_initial_state(self.np_random)
        return self.get_observation(), {}

    def step(self, action):
        self.state, reward, terminated = self.sample_transition(self.state, action, self.np_random)
        return self.get_observation(), float(reward), bool(terminated), False, {}

    def get_observation(self):
        return np.array(self.state, self.observation_space.dtype)


class Inventory(Problem):
    """Order 0, 4, 8, 12 or 16 units before a Poisson demand whose mean follows a cycle of four seasons."""

    observation_space = spaces.Box(np.float32([0, 0]), np.float32([40, 3]))  # stock, season
    action_space = spaces.Discrete(5)
    mean_demands = (3, 6, 10, 5)

    def sample_initial_state(self, rng):
        return rng.integers(15), rng.integers(4)

    def sample_transition(self, state, action, rng):
        stock, season = min(state[0] + 4 * action, 40), state[1]
        sold = min(stock, rng.poisson(self.mean_demands[season]))
        profit = 4 * sold - 1.5 * 4 * action - 3 * (action > 0) - 0.35 * (stock - sold)
        return (stock - sold, (season + 1) % 4), profit, False

    def act_as_operator(self, observation, rng):
        return rng.integers(5) if rng.random() < 0.4 else 2 * int(observation[0] < 20)

    def act_as_expert(self, observation):
        shortfall = (7, 13, 14, 8)[int(observation[1])] - observation[0]
        return int(np.clip(round(shortfall / 4), 0, 4)) if shortfall > 4 else 0


class Maintenance(Problem):
    """Run a machine fast or slowly, service it, or replace it if a spare is in stock. A breakdown ends the episode."""

    observation_space = spaces.Box(np.float32([0, 0, 0]), np.float32([2, 1, 1]))  # wear, price, has a spare
    action_space = spaces.Discrete(4)

    def action_masks(self):
        return np.array([True, True, True, bool(self.state[2])])

    def sample_initial_state(self, rng):
        return 0.5 * rng.random(), rng.random(), rng.integers(2)

    def sample_transition(self, state, action, rng):
        wear, price, has_spare = state
        if not self.action_masks()[action]:
            raise ValueError("A replacement needs a spare.")
        reward = (4 * price + 1, 2 * price + 0.5, -1, -3)[action] + rng.normal()
        wear = (wear + rng.exponential(0.1), wear + rng.exponential(0.03), 0.6 * wear, 0)[action]
        has_spare = action != 3 and (has_spare or rng.random() < 0.15)
        has_failed = action < 2 and rng.random() < 0.25 * wear**4
        return (min(wear, 2), rng.random(), has_spare), reward - 10 * has_failed, has_failed

    def act_as_operator(self, observation, rng):
        if rng.random() < 0.3:
            return rng.integers(4 if observation[2] else 3)
        return 1 if observation[0] < 0.7 else 2

    def act_as_expert(self, observation):
        wear, price, _ = observation
        return 2 if wear > 0.15 + 0.4 * price else 0 if price > 0.25 else 1


class Dosing(Problem):
    """Hold a level at 1 with a drug whose effect differs by patient, against random disturbances."""

    observation_space = spaces.Box(np.float32([-5, 0.5]), np.float32([8, 2]))  # level, sensitivity
    action_space = spaces.Box(0, 1, (1,))

    def sample_initial_state(self, rng):
        return rng.normal(0.5, 0.5), rng.uniform(0.5, 2)

    def sample_transition(self, state, action, rng):
        (level, sensitivity), dose = state, float(np.clip(action[0], 0, 1))
        level = np.clip(0.6 * level + sensitivity * dose + rng.normal(0, 0.25), -5, 8)
        return (level, sensitivity), 1 - abs(level - 1) - 0.1 * dose + rng.normal(0, 0.5), False

    def act_as_operator(self, observation, rng):
        return np.float32([np.clip(0.45 + 0.1 * (1 - observation[0]) + rng.normal(0, 0.12), 0, 1)])

    def act_as_expert(self, observation):
        return np.float32([np.clip((1 - 0.6 * observation[0]) / observation[1], 0, 1)])


class Pricing(Problem):
    """Price two perishable products for 20 days. Demand is Poisson, and what is left at the end is worthless."""

    observation_space = spaces.Box(np.float32([0, 0, 0, 0.5]), np.float32([60, 60, 20, 1.5]))  # stocks, days, market
    action_space = spaces.Box(1, 9, (2,))
    price_scales = np.array([3.0, 4.0])

    def sample_initial_state(self, rng):
        return *rng.integers(20, 61, 2), 20, rng.uniform(0.5, 1.5)

    def sample_transition(self, state, action, rng):
        stocks, (days, market), prices = np.array(state[:2]), state[2:], np.clip(action, 1, 9)
        sold = np.minimum(stocks, rng.poisson(10 * market * np.exp(-prices / self.price_scales)))
        market = np.clip(market + rng.normal(0, 0.05), 0.5, 1.5)
        return (*(stocks - sold), days - 1, market), prices @ sold, days == 1

    def act_as_operator(self, observation, rng):
        return np.float32(np.clip(3.2 + 0.05 * observation[2] + rng.normal(0, 0.9, 2), 1, 9))

    def act_as_expert(self, observation):
        demand_ratios = 10 * observation[3] * observation[2] / np.maximum(observation[:2], 0.5)
        return np.float32(np.clip(self.price_scales * np.maximum(np.log(demand_ratios), 1), 1, 9))


@cache
def load_sepsis_model():
    """Return the arrays of the MDP in the icu-sepsis package. Its code and dependencies are not needed."""
    return dict(np.load(distribution("icu-sepsis").locate_file("icu_sepsis/envs/assets/dynamics.npz")))


class Sepsis(Problem):
    """ICU-Sepsis (Choudhary, Gupta and Thomas, 2024). Survival pays 1, and the operators are the clinicians."""

    observation_space, action_space = spaces.Discrete(716), spaces.Discrete(25)
    patient_state_count, survival_state = 713, 714

    def get_observation(self):
        return np.int64(self.state)

    def sample_initial_state(self, rng):
        return rng.choice(716, p=load_sepsis_model()["d_0"])

    def sample_transition(self, state, action, rng):
        state = rng.choice(716, p=load_sepsis_model()["tx_mat"][state, action])
        return state, state == self.survival_state, state >= self.patient_state_count

    def act_as_operator(self, observation, rng):
        return rng.choice(25, p=load_sepsis_model()["expert_policy"][observation])

    @classmethod
    def compute_value(cls, actions, gamma=1.0):
        """Return the exact value of the policy that takes ``actions[state]``."""
        model, count = load_sepsis_model(), cls.patient_state_count
        transitions = model["tx_mat"][np.arange(count), actions[:count]]
        values = np.linalg.solve(np.eye(count) - gamma * transitions[:, :count], transitions[:, cls.survival_state])
        return float(model["d_0"][:count] @ values)


TIME_LIMITS = {Inventory: 30, Maintenance: 50, Dosing: 30, Pricing: None, Sepsis: None}
for problem, time_limit in TIME_LIMITS.items():
    gym.register(f"{problem.__name__}-v0", f"{__name__}:{problem.__name__}", max_episode_steps=time_limit)
