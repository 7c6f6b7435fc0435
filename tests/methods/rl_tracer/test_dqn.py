import pytest
import torch

from roadbench.learning.checkpoint import Checkpoint
from roadbench.learning.schedule import Schedule
from roadbench.methods.rl_tracer.dqn import DqnTrainer, compute_double_q_targets
from roadbench.methods.rl_tracer.q_network import QNetwork
from roadbench.methods.rl_tracer.settings import TracerSettings
from tests.graphs import CROSSROADS
from tests.methods.rl_tracer.scenes import NOISE_SCENES


def test_double_q_target_evaluates_online_action_with_target_network():
    returns, discounts = torch.tensor([1.0, 2]), torch.tensor([0.5, 0])
    online_q, target_q = torch.tensor([[1.0, 9], [5, 2]]), torch.tensor([[70.0, 10], [20, 90]])
    assert compute_double_q_targets(returns, discounts, online_q, target_q).tolist() == [6, 2]


def test_interrupted_training_resumes_from_checkpoint(tmp_path):
    settings = TracerSettings(agents=2, greedy_fill=20, q_batch_size=4, replay_capacity=64, validations=2)
    checkpoint, scores = Checkpoint(tmp_path, "agent", 0.0), [0.25]

    def run_training():
        trainer = DqnTrainer(QNetwork(settings, pretrained=False), NOISE_SCENES, [CROSSROADS], settings, 0, "fp32")
        return trainer.fit(Schedule.create(4, 4, None), scores.pop, checkpoint)

    with pytest.raises(IndexError, match="empty list"):  # The second validation interrupts training.
        run_training()
    assert set(checkpoint.load()) == {"network", "target", "scaler", "optimizer", "history", "schedule"}
    scores.append(0.75)
    assert [(row["step"], row["validation_apls"]) for row in run_training()] == [(2, 0.25), (4, 0.75)]
