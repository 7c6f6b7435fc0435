"""The settings and presets of the tracer."""

from typing import Any, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from roadbench.learning.settings import GPU_PRESET, Fraction
from roadbench.learning.tracing.settings import TracingSettings


class TracerSettings(TracingSettings):
    """The defaults are the ``cpu`` preset. Inherited fields configure the segmenter."""

    crop_px: int = Field(128, ge=64, le=4096, multiple_of=32)
    """The side length of a training crop."""
    decoder_width: NonNegativeInt = 64
    """The channel count of DDRNet's high-resolution branch; 0 selects 128."""
    cldice: NonNegativeFloat = 0.5
    """The weight of clDice in the segmenter's loss."""

    directions: Literal[16, 32] = 16
    """The number of move directions."""
    step_px: float = Field(8.0, ge=4, le=64)
    """The length of a move."""
    view_px: int = Field(32, ge=32, le=512, multiple_of=32)
    """The side length of the observation window."""
    view_stride: Literal[1, 2] = 1
    """The sampling stride of the observation window, in pixels."""
    history: int = Field(4, ge=1, le=64)
    """The number of most recent actions in an observation."""

    distance_weight: NonNegativeFloat = 2.0
    """The penalty per pixel of distance between agent and road (alpha)."""
    length_weight: NonNegativeFloat = 1.0
    """The reward per pixel of road traversed (beta)."""
    divergence_penalty: NonNegativeFloat = 35.0
    """The penalty for moving to a road that is not reachable along the ground truth."""
    revisit_penalty: NonNegativeFloat = 25.0
    """The penalty for traversing visited road."""
    backtrack_penalty: PositiveFloat = 55.0
    """The penalty for backtracking away from unvisited road, and the maximum penalty of any action."""

    episode_steps: int = Field(300, ge=2, le=10000)
    """An episode is truncated after this many steps."""
    failure_window: PositiveInt = 10
    """An episode fails when the mean of this many rewards falls below `failure_reward`."""
    failure_reward: float = -15.0
    """The mean reward over `failure_window` steps below which an episode fails."""
    undo_steps: PositiveInt = 15
    """A failed episode is resumed from this many steps earlier."""
    full_reset: Fraction = 0.3
    """The probability that a failed episode is reset instead of resumed."""

    q_encoder: str = Field("small", pattern=r"^[\w.]+$")
    """The Q-network's image encoder: `small` (a stem and two Fused-MBConv blocks) or a timm EfficientNetV2."""
    q_encoder_weights: str | None = None
    """A local .safetensors file with the pretrained weights of a timm `q_encoder`, used instead of the download."""
    transformer_layers: PositiveInt = 1
    """The number of Transformer layers that encode the action history."""
    mlp_layers: PositiveInt = 2
    """The number of 128-unit hidden layers after the window and history features are concatenated."""

    dueling: bool = True
    """Predict the state value and the action advantages separately (Wang et al., 2016)."""

    agents: int = Field(64, ge=1, le=4096)
    """The number of concurrent episodes."""
    replay_capacity: int = Field(400_000, ge=64, le=100_000_000)
    """The number of transitions in the replay buffer."""
    priority_exponent: Fraction = 0.2
    """The exponent that converts a temporal-difference error to a replay priority (alpha)."""
    importance_start: Fraction = 0.4
    """The initial exponent of the importance weights (beta), which is annealed to 1."""
    discount: float = Field(0.6, ge=0, lt=1)
    """The discount factor (gamma)."""
    n_step: int = Field(1, ge=1, le=32)
    """The number of rewards in an n-step return."""
    target_every: PositiveInt = 25
    """The number of updates between copies to the target network."""
    epsilon_start: Fraction = 0.2
    """The initial probability of a random action."""
    epsilon_end: Fraction = 0.05
    """The final probability of a random action."""
    swerve: Fraction = 0.4
    """The probability that a non-random move in training is rotated by one or two directions."""
    updates_per_step: PositiveFloat = 1 / 32
    """The number of updates per collected transition."""
    q_batch_size: int = Field(64, ge=2)
    """The number of transitions per update."""
    q_learning_rate: PositiveFloat = 2e-3
    """The Q-network's peak learning rate."""
    q_weight_decay: NonNegativeFloat = 1e-4
    """The Q-network's weight decay."""
    consistency_every: NonNegativeInt = 8
    """The number of updates between optimizer steps on the consistency loss; 0 disables it."""

    greedy_fill: NonNegativeInt = 100_000
    """The number of reward-greedy transitions that prefill the replay buffer; 0 disables prefilling."""
    stop_off_road: NonNegativeInt = 3
    """Discard and backtrack this many consecutive moves that end at a low road probability; 0 disables it."""
    clean_up: bool = True
    """Remove spurs and fragments with a low road probability, and bridge short gaps."""
    q_views: Literal[1, 2, 4, 8] = 8
    """The number of mirrored and rotated views over which Q-values are averaged in prediction."""
    decoder: Literal["agent", "skeleton"] = "agent"
    """`skeleton` skeletonizes the segmenter's mask instead of tracing."""

    @model_validator(mode="after")
    def _check_q_encoder_accepts_weights(self) -> Self:
        if self.q_encoder == "small" and self.q_encoder_weights is not None:
            raise ValueError(
                f"q_encoder_weights={self.q_encoder_weights} cannot be used with q_encoder=small, which has no "
                "pretrained weights. Set q_encoder to the timm model of that file"
            )
        return self


_THESIS_AGENT: dict[str, Any] = {
    "directions": 32,
    "history": 10,
    "q_encoder": "tf_efficientnetv2_b0.in1k",
    "transformer_layers": 6,
    "mlp_layers": 3,
    "q_learning_rate": 5e-4,
    "q_batch_size": 128,
    "discount": 0.75,
    "scene_px": 768,
    "scene_megapixels": 600.0,
    "default_updates": 100_000,
}

PRESETS: dict[str, dict[str, Any]] = {
    "cpu": {},
    "gpu": GPU_PRESET
    | _THESIS_AGENT
    | {"view_px": 128, "replay_capacity": 2_000_000, "segmenter_share": 0.3, "q_views": 4},
    "paper": GPU_PRESET
    | _THESIS_AGENT
    | {
        "encoder": "resnetblur18",
        "encoder_rate": 1.0,
        "views": 1,
        "segmenter_share": 0.2,
        "step_px": 10.0,
        "view_px": 256,
        "epsilon_start": 0.3,
        "episode_steps": 1000,
        "failure_reward": -5.0,
        "full_reset": 0.1,
        "agents": 10,
        "replay_capacity": 9000,
        "priority_exponent": 0.8,
        "n_step": 3,
        "dueling": False,
        "swerve": 0.0,
        "updates_per_step": 0.2,
        "greedy_fill": 0,
        "stop_off_road": 0,
        "clean_up": False,
        "q_views": 1,
    },
}
