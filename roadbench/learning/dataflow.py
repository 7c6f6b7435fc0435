"""Finding which layer of a network feeds which, by observing one forward pass."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

_METADATA_FUNCTIONS = ("__get__", "size", "dim")


class _UseRecorder(TorchFunctionMode):
    """Lists the consumers of each layer's output. None stands for any operation outside a layer."""

    def __init__(self) -> None:
        super().__init__()
        self.call_counts: Counter[nn.Module] = Counter()
        self.consumers: dict[nn.Module, list[nn.Module | None]] = {}
        self._producers: dict[int, tuple[nn.Module, Tensor]] = {}  # Holding a tensor keeps its id unique.
        self._is_inside_layer = False

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        result = function(*args, **(kwargs or {}))
        is_metadata = getattr(function, "__name__", "") in _METADATA_FUNCTIONS and not isinstance(result, Tensor)
        if not self._is_inside_layer and not is_metadata:
            self.record_use(None, (args, kwargs))
        return result

    def record_use(self, consumer: nn.Module | None, values: Any) -> None:
        for value in tree_leaves(values):
            if producer := self._producers.get(id(value)):
                self.consumers[producer[0]].append(consumer)

    def enter_layer(self, layer: nn.Module, inputs: Any) -> None:
        self._is_inside_layer = True
        self.call_counts[layer] += 1
        self.consumers.setdefault(layer, [])
        self.record_use(layer, inputs)

    def exit_layer(self, layer: nn.Module, _inputs: Any, output: Any) -> None:
        self._is_inside_layer = False
        if isinstance(output, Tensor):
            self._producers[id(output)] = layer, output


def find_successors(
    network: nn.Module, images: Tensor, atomic_types: tuple[type[nn.Module], ...]
) -> dict[nn.Module, nn.Module | None]:
    """Run `network`, and return the successor of each layer that is called once.

    A layer is a module without hooks that has no children or is of `atomic_types`. Its successor is the only consumer
    of its output if that is such a layer too, and None otherwise.
    """
    recorder = _UseRecorder()
    atomic_modules = [module for module in network.modules() if type(module) in atomic_types]
    inner_modules = {child for module in atomic_modules for child in module.children()}
    layers = [
        module
        for module in network.modules()
        if (type(module) in atomic_types or not (module._modules or module in inner_modules))
        and not (module._forward_pre_hooks or module._forward_hooks)
    ]
    handles = [layer.register_forward_pre_hook(recorder.enter_layer) for layer in layers]
    handles += [layer.register_forward_hook(recorder.exit_layer) for layer in layers]
    with recorder:
        outputs = network(images)
    recorder.record_use(None, outputs)
    for handle in handles:
        handle.remove()
    single_layers = {layer for layer, call_count in recorder.call_counts.items() if call_count == 1}
    return {
        layer: consumers[0] if len(consumers) == 1 and consumers[0] in single_layers else None
        for layer, consumers in recorder.consumers.items()
        if layer in single_layers
    }
