"""Double DQN (van Hasselt et al., 2016) with the self-supervised consistency loss of the thesis."""

import copy
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from roadbench._utils.typing import Ints
from roadbench.graph import RoadGraph
from roadbench.learning.flop import count_flop
from roadbench.learning.precision import autocast
from roadbench.learning.schedule import Schedule, compute_learning_rate_factor
from roadbench.learning.tracing.trainer import AgentTrainer
from roadbench.methods.rl_tracer.augmentation import compute_transformed_q_values, sample_transform
from roadbench.methods.rl_tracer.episodes import EpisodeBatch
from roadbench.methods.rl_tracer.observation import Scenes
from roadbench.methods.rl_tracer.q_network import REWARD_SCALE, convert_to_tensors
from roadbench.methods.rl_tracer.replay import PrioritizedReplay, TransitionBatch, compute_capacity_per_agent
from roadbench.methods.rl_tracer.settings import TracerSettings
from roadbench.methods.rl_tracer.state import BACKTRACK, RUNNING

_RANDOM_BACKTRACK_PROBABILITY = 0.2  # Given that the action is random.
_SWERVE_OFFSETS = (-2, -1, -1, 1, 1, 2)  # In directions; sampled uniformly.
_MAX_PREFILL_BUDGET_FRACTION = 0.1
_MAX_WARMUP_CAPACITY_FRACTION = 0.25
_MAX_GRADIENT_NORM = 10.0


def compute_double_q_targets(
    returns: Tensor, discounts: Tensor, next_online_q: Tensor, next_target_q: Tensor
) -> Tensor:
    """Return the TD targets: the online network selects the next action, and the target network evaluates it."""
    return returns + discounts * next_target_q.gather(1, next_online_q.argmax(dim=1, keepdim=True))[:, 0]


class DqnTrainer(AgentTrainer):
    """Collects transitions from concurrent episodes, and trains a Q-network on them.

    Parameters
    ----------
    network
        The online network, which is trained in place.
    scenes
        The images in which episodes run.
    graphs_px
        The ground truth of each scene.
    settings
        The hyperparameters.
    seed
        The seed of exploration, replay sampling and augmentation.
    precision
        ``fp32``, ``bf16`` or ``fp16``.
    """

    plotted_columns = ("loss", "reward", "episode_length")
    learning_rate_setting = "q_learning_rate"

    def __init__(
        self,
        network: nn.Module,
        scenes: Scenes,
        graphs_px: Sequence[RoadGraph],
        settings: TracerSettings,
        seed: int,
        precision: str,
    ) -> None:
        super().__init__(network, settings.q_weight_decay, _MAX_GRADIENT_NORM, settings.validations, precision)
        self.settings, self.target_network = settings, copy.deepcopy(network).eval().requires_grad_(False)
        self.components["target"] = self.target_network
        self.rng = np.random.default_rng(seed)
        retained_states = compute_capacity_per_agent(settings) + settings.n_step
        self.episodes = EpisodeBatch(scenes, graphs_px, settings, settings.agents, retained_states)
        self.episodes.reset(self.episodes.sample_start_nodes(self.rng))
        self.replay = PrioritizedReplay(self.episodes, settings)
        inputs = convert_to_tensors({name: array[:1] for name, array in self.episodes.observe().items()}, self.device)
        # Both are for one observation.
        self._forward_flop = count_flop(network, *inputs, training=False)
        self._training_flop = (
            count_flop(network, *(torch.cat((tensor, tensor)) for tensor in inputs), training=True) / 2
        )
        self._pending_transitions = 0.0

    def update(self, update_number: int, progress: float) -> dict[str, float]:
        settings = self.settings
        epsilon = settings.epsilon_start + (settings.epsilon_end - settings.epsilon_start) * progress
        self._pending_transitions += 1 / settings.updates_per_step
        while self._pending_transitions >= settings.agents:
            self._collect_transitions(self._select_greedy_actions(), epsilon)
            self._pending_transitions -= settings.agents

        self.optimizer.param_groups[0]["lr"] = settings.q_learning_rate * compute_learning_rate_factor(progress)
        beta = settings.importance_start + (1 - settings.importance_start) * progress
        batch = self.replay.sample_batch(settings.q_batch_size, beta, self.rng)
        self.samples["loss"].append(self._update_q_values(batch))
        if settings.consistency_every and update_number % settings.consistency_every == 0:
            self.samples["consistency"].append(self._update_consistency(batch))
        if update_number % settings.target_every == 0:
            self.target_network.load_state_dict(self.network.state_dict())
        return {"epsilon": epsilon}

    def prepare(self, schedule: Schedule) -> None:
        """Collect `greedy_fill` oracle transitions, and then on-policy ones until there are enough for a batch."""
        settings, deadline_s = self.settings, schedule.elapsed_s + _MAX_PREFILL_BUDGET_FRACTION * schedule.budget_s
        for _ in range(min(settings.greedy_fill, settings.replay_capacity) // settings.agents):
            self._collect_transitions(self.episodes.select_oracle_actions(), settings.epsilon_start)
            if schedule.elapsed_s > deadline_s:
                break
        # The step that resets an episode stores no transition, so a small buffer may never hold a whole batch.
        min_transitions = min(settings.q_batch_size, int(_MAX_WARMUP_CAPACITY_FRACTION * settings.replay_capacity))
        while np.count_nonzero(self.replay.priorities) < min_transitions:
            self._collect_transitions(self._select_greedy_actions(), settings.epsilon_start)

    @torch.no_grad()
    def _select_greedy_actions(self) -> Ints:
        with autocast(self.precision, self.device):
            q_values = self.network.eval()(*convert_to_tensors(self.episodes.observe(), self.device))
        self.pending_flop += len(q_values) * self._forward_flop
        actions: Ints = q_values.argmax(dim=1).cpu().numpy()
        return actions

    def _collect_transitions(self, actions: Ints, epsilon: float) -> None:
        """Step every episode with `actions`, perturbed by `swerve` and by epsilon-greedy exploration."""
        rng, agent_count, direction_count = self.rng, len(actions), self.settings.directions
        random_moves = rng.integers(1, direction_count + 1, agent_count)
        random_actions = np.where(rng.random(agent_count) < _RANDOM_BACKTRACK_PROBABILITY, BACKTRACK, random_moves)
        swerved_moves = (actions - 1 + rng.choice(_SWERVE_OFFSETS, agent_count)) % direction_count + 1
        is_swerved = (actions != BACKTRACK) & (rng.random(agent_count) < self.settings.swerve)
        actions = np.where(is_swerved, swerved_moves, actions)
        was_running = self.episodes.states["outcome"] == RUNNING
        self.episodes.step(np.where(rng.random(agent_count) < epsilon, random_actions, actions), rng)
        self.replay.add_transitions()
        next_states = self.episodes.states[was_running]
        self.samples["reward"] += next_states["reward"].tolist()
        self.samples["episode_length"] += next_states["step_number"][next_states["outcome"] != RUNNING].tolist()

    def _update_q_values(self, batch: TransitionBatch) -> float:
        """Take an optimizer step on the importance-weighted Huber TD loss, update priorities, and return the loss."""
        returns, discounts, weights = (
            torch.tensor(array, dtype=torch.float32, device=self.device)
            for array in (batch.returns / REWARD_SCALE, batch.discounts, batch.importance_weights)
        )
        with autocast(self.precision, self.device):
            with torch.no_grad():
                next_inputs = convert_to_tensors(batch.next_observations, self.device)
                next_online_q, next_target_q = self.network.eval()(*next_inputs), self.target_network(*next_inputs)
                td_targets = compute_double_q_targets(returns, discounts, next_online_q, next_target_q)
            q_values = self.network.train()(*convert_to_tensors(batch.observations, self.device))
        self.pending_flop += len(q_values) * (2 * self._forward_flop + self._training_flop)
        action_q = q_values.gather(1, torch.from_numpy(batch.actions).to(self.device)[:, None])[:, 0]
        loss = self.step_optimizer((weights * F.huber_loss(action_q, td_targets, reduction="none")).mean())
        self.replay.update_priorities(batch.slots, (action_q.detach() - td_targets).cpu().numpy())
        return loss

    def _update_consistency(self, batch: TransitionBatch) -> float:
        """Take an optimizer step on Equation 3.4, for half of `batch` under one transform, and return the loss."""
        inputs = convert_to_tensors({name: array[::2] for name, array in batch.observations.items()}, self.device)
        matrix = sample_transform(self.settings.directions, self.rng)
        self.network.eval()  # Both forward passes must use the same batch-norm statistics.
        with autocast(self.precision, self.device):
            with torch.no_grad():
                original_q = self.network(*inputs)
            transformed_q = compute_transformed_q_values(self.network, *inputs, [matrix], self.settings.directions)[0]
        self.pending_flop += len(original_q) * (self._forward_flop + self._training_flop)
        return self.step_optimizer(F.mse_loss(transformed_q, original_q))
