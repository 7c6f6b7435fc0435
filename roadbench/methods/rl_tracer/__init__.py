"""A Double-DQN agent that traces roads (Sarang, MSc thesis, Concordia, 2022)."""

from roadbench.plugin import MethodSpec, hookimpl


@hookimpl
def roadbench_methods() -> list[MethodSpec]:
    """Return the spec of the `rl_tracer` method."""
    summary = "A Double-DQN agent that follows roads step by step."
    return [MethodSpec("rl_tracer", summary, f"{__name__}.method:RlTracer", "2")]
