"""The paper's stacked multi-branch hourglass, and D-LinkNet with an orientation head.

Orientation only shapes training, so neither network returns it in evaluation mode.
"""

import torch
from timm.models.resnet import BasicBlock
from torch import Tensor, nn
from torch.nn import functional as F

from roadbench.learning import DLinkNet, SupervisedSettings, Tensors, conv_block, mask_head
from roadbench.learning.baselines import to_binary_logit
from roadbench.learning.networks import create_decoder_block
from roadbench.methods.orientation.labels import BACKGROUND, CLASS_COUNT

PAPER_OUTPUT_STRIDES = {"stack_1": 4, "stack_2": 4, "half": 2, "full": 1}
"""The stride of each supervised output of `HourglassNetwork`, by the suffix of its name."""

_TASK_CLASS_COUNTS = {"mask": 2, "orientation": CLASS_COUNT}
_HOURGLASS_WIDTH = 128
_HOURGLASS_DEPTH = 3
_BLOCKS_PER_UNIT = 3
_BACKGROUND_PRIOR_LOGIT = 5.5  # Against 36 logits of 0, a probability of 0.87.


class TwoHeadNetwork(nn.Module):
    """D-LinkNet's outputs ``mask`` and, at stride 4, ``orientation``."""

    def __init__(self, settings: SupervisedSettings, pretrained: bool) -> None:
        super().__init__()
        self.body = DLinkNet(settings, pretrained)
        width = self.body.channels[4]
        self.mask = mask_head(width, settings.decoder_width > 0)
        classifier = nn.Conv2d(width, CLASS_COUNT, 1)
        classifier.bias = nn.Parameter(_BACKGROUND_PRIOR_LOGIT * (torch.arange(CLASS_COUNT) == BACKGROUND))
        self.orientation = nn.Sequential(conv_block(width, width, 1), classifier)

    def forward(self, images: Tensor) -> Tensors:
        """Return the logits."""
        features = self.body(images)[4]
        return {"mask": self.mask(features)} | ({"orientation": self.orientation(features)} if self.training else {})


def _create_unit(width: int) -> nn.Sequential:
    return nn.Sequential(*(BasicBlock(width, width) for _ in range(_BLOCKS_PER_UNIT)))


class _Hourglass(nn.Module):
    """An hourglass whose downward path and skip connections are shared, with an upward path for each task."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.skips = nn.ModuleList(_create_unit(width) for _ in range(_HOURGLASS_DEPTH))
        self.downward = nn.ModuleList(_create_unit(width) for _ in range(_HOURGLASS_DEPTH))
        self.bottoms = nn.ModuleDict({task: _create_unit(width) for task in _TASK_CLASS_COUNTS})
        self.upward = nn.ModuleList(
            nn.ModuleDict({task: _create_unit(width) for task in _TASK_CLASS_COUNTS}) for _ in range(_HOURGLASS_DEPTH)
        )

    def forward(self, features: Tensor) -> Tensors:
        """Return each task's features, at the resolution of `features`."""
        skips = []
        for skip_unit, downward_unit in zip(self.skips, self.downward, strict=True):
            skips.append(skip_unit(features))
            features = downward_unit(F.max_pool2d(features, 2))
        outputs = {task: unit(features) for task, unit in self.bottoms.items()}
        for skip, units in zip(skips[::-1], self.upward, strict=True):
            outputs = {
                task: skip + F.interpolate(unit(outputs[task]), scale_factor=2) for task, unit in units.named_children()
            }
        return outputs


class _Branch(nn.Module):
    """One task's layers outside the hourglasses."""

    def __init__(self, width: int, class_count: int) -> None:
        super().__init__()
        self.necks = nn.ModuleList(nn.Sequential(_create_unit(width), conv_block(width, width, 1)) for _ in range(2))
        self.classifiers = nn.ModuleList(nn.Conv2d(width, class_count, 1) for _ in range(2))
        self.feature_projection, self.logit_projection = nn.Conv2d(width, width, 1), nn.Conv2d(class_count, width, 1)
        self.decoder = create_decoder_block(width, width // 2)
        self.half_classifier = nn.Conv2d(width // 2, class_count, 1)
        self.full_classifier = nn.Sequential(
            nn.ConvTranspose2d(width // 2, width // 4, 3, stride=2),
            nn.ReLU(inplace=True),
            nn.Conv2d(width // 4, width // 4, 3),
            nn.ReLU(inplace=True),
            nn.Conv2d(width // 4, class_count, 2, padding=1),
        )

    def run_first_stack(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """Return the logits after the first hourglass, and this task's addition to the input of the second."""
        features = self.necks[0](features)
        logits = self.classifiers[0](features)
        return logits, self.feature_projection(features) + self.logit_projection(logits)

    def run_second_stack(self, features: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the logits at strides 4, 2 and 1 after the second hourglass."""
        features = self.necks[1](features)
        upsampled = self.decoder(features)
        return self.classifiers[1](features), self.half_classifier(upsampled), self.full_classifier(upsampled)


class HourglassNetwork(nn.Module):
    """Outputs ``mask`` and, in training, ``mask_SUFFIX`` and ``orientation_SUFFIX`` for `PAPER_OUTPUT_STRIDES`."""

    def __init__(self) -> None:
        super().__init__()
        width, stem_width = _HOURGLASS_WIDTH, _HOURGLASS_WIDTH // 2
        self.stem = nn.Sequential(
            nn.Conv2d(3, stem_width, 7, stride=2, padding=3, bias=False),
            nn.BatchNorm2d(stem_width),
            nn.ReLU(inplace=True),
            BasicBlock(stem_width, stem_width),
            nn.MaxPool2d(2),
            BasicBlock(stem_width, stem_width),
            BasicBlock(stem_width, width, downsample=conv_block(stem_width, width, 1)[:2]),
        )
        self.hourglasses = nn.ModuleList(_Hourglass(width) for _ in range(2))
        self.mask, self.orientation = (_Branch(width, class_count) for class_count in _TASK_CLASS_COUNTS.values())

    def forward(self, images: Tensor) -> Tensors:
        """Return the logits. A mask has one channel."""
        features, branches = self.stem(images), {"mask": self.mask, "orientation": self.orientation}
        task_features, logits = self.hourglasses[0](features), {}
        for task, branch in branches.items():
            logits[task], projection = branch.run_first_stack(task_features[task])
            features = features + projection
        task_features, outputs = self.hourglasses[1](features), {}
        for task in branches if self.training else ["mask"]:
            task_logits = (logits[task], *branches[task].run_second_stack(task_features[task]))
            for suffix, values in zip(PAPER_OUTPUT_STRIDES, task_logits, strict=True):
                outputs[f"{task}_{suffix}"] = to_binary_logit(values) if task == "mask" else values
        return (outputs if self.training else {}) | {"mask": outputs["mask_full"]}
