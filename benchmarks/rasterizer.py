"""Time the rasterizer's forward and backward passes: PyCUDA, eager torch and torch.compile."""

import argparse
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.utils.benchmark import Timer

from roadbench.learning.cuda_graph import WARMUP_CALL_COUNT, GraphedFunction
from roadbench.methods.palis.rasterizer import RasterizerConfig, choose_backend, segment_dice

_ROAD_PATCH_FRACTION = 0.15  # Typical of a city.
_GRAPH_REPEAT_COUNT = 20


def format_rasterizer_times(device_name: str) -> str:
    """Return a Markdown table for a synthetic batch of 16 x 512 px, or on a CPU for a tiny one in eager torch."""
    device, config = torch.device(device_name), RasterizerConfig()
    is_cuda = device.type == "cuda"
    batch_size, side = (16, 64) if is_cuda else (2, 4)
    torch.manual_seed(0)
    segments = config.patch_px * torch.rand(batch_size, side, side, 4, device=device)
    target = torch.rand(batch_size, side * config.patch_px, side * config.patch_px, device=device)
    active = torch.rand(batch_size, side, side, device=device) < _ROAD_PATCH_FRACTION
    versions: dict[str, Callable[..., Tensor]] = {"eager torch": segment_dice}
    if is_cuda:
        versions["torch.compile"] = torch.compile(segment_dice)
    if choose_backend("auto", device) == "pycuda":
        versions["PyCUDA"] = partial(segment_dice, backend="pycuda")

    def compute_gradient(version: Callable[..., Tensor]) -> Tensor:
        endpoints = segments.detach().requires_grad_()
        return torch.autograd.grad(version(endpoints, target, active, config), endpoints)[0]

    expected = compute_gradient(segment_dice)
    lines = ["| Rasterizer | Called from Python, µs | In a CUDA graph, µs | Gradient error |", "|---|---|---|---|"]
    for name, version in versions.items():
        call = partial(compute_gradient, version)
        error = ((call() - expected).abs().max() / expected.abs().max()).item()
        graph_time = f"{_time_in_graph_us(call, device):.1f}" if is_cuda else "-"
        lines.append(f"| {name} | {_time_us(call):.0f} | {graph_time} | {error:.0e} |")
    return "\n".join(lines)


def _time_us(call: Callable[[], object]) -> float:
    return 1e6 * Timer("call()", globals={"call": call}).blocked_autorange(min_run_time=1).median


def _time_in_graph_us(call: Callable[[], Tensor], device: torch.device) -> float:
    """Time the device's work alone, as one of several calls in a replayed graph."""
    graphed = GraphedFunction(lambda _: {str(index): call() for index in range(_GRAPH_REPEAT_COUNT)}, device)
    for _ in range(WARMUP_CALL_COUNT + 1):
        graphed({})
    return _time_us(partial(graphed, {})) / _GRAPH_REPEAT_COUNT


def main() -> None:
    """Print the table."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda:0")
    print(format_rasterizer_times(parser.parse_args().device))


if __name__ == "__main__":
    main()
