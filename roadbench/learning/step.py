"""One optimization step of a supervised method: augmentation, both passes and the parameter update."""

import logging
from collections.abc import Callable

import torch
from torch import Tensor, distributed, nn
from torch.nn.parallel import DistributedDataParallel

from roadbench._utils.allocator import retain_freed_memory
from roadbench.learning import winograd
from roadbench.learning.cuda_graph import WARMUP_CALL_COUNT, GraphedFunction
from roadbench.learning.flop import count_flop
from roadbench.learning.loader import Tensors
from roadbench.learning.mean_teacher import Teacher
from roadbench.learning.networks import InputNormalizer, scale_channels
from roadbench.learning.precision import autocast
from roadbench.learning.schedule import compute_learning_rate_factor
from roadbench.learning.settings import SupervisedSettings

Losses = Callable[[Tensors, Tensors], Tensors]

# Color jitter. Levels are 8-bit pixel values, and deviations are multiples of `colour_jitter`.
_TINT_DEVIATION = 0.3
_CONTRAST_PIVOT_LEVEL = 110
_BRIGHTNESS_DEVIATION_LEVELS = 100


class TrainingStep:
    """Updates `network` from a batch. On a GPU it neither copies from the host nor waits for the device.

    The parameters are those of `fit`. `queries` holds an example of each of its `query_labels`.

    Attributes
    ----------
    warmup_step_count
        How many of the first steps include compilation or capture.
    """

    def __init__(
        self,
        network: nn.Module,
        losses: Losses,
        settings: SupervisedSettings,
        device: torch.device,
        precision: str,
        teacher: Teacher | None = None,
        queries: Tensors | None = None,
    ) -> None:
        self.network, self.losses, self.settings = network, losses, settings
        self.device, self.precision, self.teacher = device, precision, teacher
        self.optimizer = _create_optimizer(network, settings)
        self.scaler = torch.amp.GradScaler(device.type, enabled=precision == "fp16")
        self._peak_rates = [group["lr"] for group in self.optimizer.param_groups]
        self._normalizer = InputNormalizer().to(device)
        self._query_labels = tuple(queries or ())
        self.is_distributed = is_distributed = distributed.is_available() and distributed.is_initialized()
        self._model = DistributedDataParallel(network, find_unused_parameters=True) if is_distributed else network
        self._step, self._progress = 0, 0.0
        inputs = torch.empty(settings.batch_size, 3, settings.crop_px, settings.crop_px, device="meta")
        self._student_flop = count_flop(network, inputs, training=True, named_inputs=queries)
        self._teacher_flop = count_flop(network, inputs, training=False) if teacher and teacher.weight else 0.0

        self._winograd_layers = winograd.list_supported_layers(network) if precision == "fp32" else []
        if self._winograd_layers:
            winograd.compile_kernels()
        if device.type == "cpu":
            retain_freed_memory()
            if teacher:
                teacher.fuse_network(precision)

        # A teacher's work changes with the step, and DDP searches for unused parameters on the host.
        is_static = device.type == "cuda" and not is_distributed and teacher is None
        self._compiled_losses = torch.compile(self.compute_losses) if is_static and settings.compile else None
        self._graphed_update = GraphedFunction(self._update, device) if is_static and settings.cuda_graph else None
        self.warmup_step_count = WARMUP_CALL_COUNT + 1 if self._graphed_update else int(device.type != "cpu")
        self._learning_rates = [torch.zeros((), device=device) for _ in self._peak_rates]

    def __call__(self, batch: Tensors, step: int, progress: float) -> Tensors:
        """Take step number `step`, at `progress` of the schedule, and return the detached loss terms."""
        self._step, self._progress = step, progress
        factor = compute_learning_rate_factor(progress)
        groups = zip(self.optimizer.param_groups, self._peak_rates, self._learning_rates, strict=True)
        for group, peak_rate, rate in groups:
            # A replay reads the rate from device memory.
            group["lr"] = rate.fill_(peak_rate * factor) if self._graphed_update else peak_rate * factor
        return {name: term.clone() for name, term in (self._graphed_update or self._update)(batch).items()}

    def get_flop(self, progress: float) -> float:
        """Return the networks' operations in a step at `progress` of the schedule."""
        return self._student_flop + (self._teacher_flop if self.teacher and self.teacher.is_active(progress) else 0.0)

    def compute_losses(self, batch: Tensors) -> Tensors:
        """Augment the batch's images, run the network, and return the loss terms."""
        images = self.teacher.apply_occlusion(batch["image"]) if self.teacher else batch["image"]
        inputs = self._normalizer(_apply_color_jitter(images, self.settings.colour_jitter))
        with autocast(self.precision, self.device):
            outputs = self._model(inputs, **{name: batch[name] for name in self._query_labels})
        outputs = {name: _to_float32(value) for name, value in outputs.items()}
        terms = self.losses(outputs, batch)
        if self.teacher:
            self.teacher.update_ema(self.network, self._step)
            with autocast(self.precision, self.device):
                terms |= self.teacher.compute_losses(outputs, batch["image"], self._progress)
        return terms

    def _update(self, batch: Tensors) -> Tensors:
        with winograd.replace_convolutions(self._winograd_layers):
            terms = self._try_compiled_losses(batch) or self.compute_losses(batch)
        self.scaler.scale(torch.stack(list(terms.values())).sum()).backward()
        for group in self.optimizer.param_groups if self._graphed_update else ():
            group["capturable"] = torch.cuda.is_current_stream_capturing()  # torch warns if it is set in eager steps.
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()
        return {name: term.detach() for name, term in terms.items()}

    def _try_compiled_losses(self, batch: Tensors) -> Tensors | None:
        """Return None if compilation is disabled or fails, as it does without Triton or a C compiler."""
        if self._compiled_losses is None:
            return None
        try:
            return self._compiled_losses(batch)
        except Exception as error:  # An error in the method itself is raised again by the eager call.
            cause = f"{type(error).__name__}: {error}".partition("\n")[0]
            logging.getLogger("roadbench").warning("torch.compile failed (%s). Training without it.", cause)
            self._compiled_losses = None
            return None


def _to_float32(output: Tensor) -> Tensor:
    return output.float() if isinstance(output, Tensor) and output.dtype in (torch.float16, torch.bfloat16) else output


def _create_optimizer(network: nn.Module, settings: SupervisedSettings) -> torch.optim.Optimizer:
    encoder_parameters: list[nn.Parameter] = []
    other_parameters: list[nn.Parameter] = []
    for name, parameter in network.named_parameters():
        (encoder_parameters if "encoder" in name.split(".") else other_parameters).append(parameter)
    groups = [
        {"params": encoder_parameters, "lr": settings.learning_rate * settings.encoder_rate},
        {"params": other_parameters, "lr": settings.learning_rate},
    ]
    return torch.optim.AdamW(groups, weight_decay=settings.weight_decay, fused=True)


def _apply_color_jitter(images: Tensor, deviation: float) -> Tensor:
    """Randomize the contrast, brightness and tint of each (height, width, 3) image."""
    if not deviation:
        return images
    noise = deviation * torch.randn(len(images), 1, 1, 5, device=images.device)
    gain = (noise[..., :1] + _TINT_DEVIATION * noise[..., 2:]).exp()
    shift = _CONTRAST_PIVOT_LEVEL * (1 - gain[..., :1].sqrt()) + _BRIGHTNESS_DEVIATION_LEVELS * noise[..., 1:2]
    return scale_channels(images, gain, shift.expand_as(gain)).clamp_(0, 255)
