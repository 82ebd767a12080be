"""Where the batch dimension is in a module's arguments and outputs."""

from collections.abc import Iterable, Mapping
from typing import Any

from torch import nn

from lightning_lockstep.data.structures import Path, dotted
from lightning_lockstep.data_parallel import layers
from lightning_lockstep.errors import ConfigurationError

_FEATURES_LAST = {
    layer.forward for layer in (nn.Linear, nn.Bilinear, nn.LayerNorm, nn.RMSNorm, nn.RNNCell, nn.LSTMCell, nn.GRUCell)
}


class Choices:
    """The options `batch_dim` and `unbatched`.

    `by_name` has the batch dimension for each name in them, or None for a value that every replica gets whole. `unused`
    has the names that have matched nothing so far.
    """

    def __init__(self, batch_dim: int | Mapping[str, int] = 0, unbatched: Iterable[str] = ()) -> None:
        named = dict(batch_dim) if isinstance(batch_dim, Mapping) else {}
        self.default: Any = 0 if isinstance(batch_dim, Mapping) else batch_dim
        valid = all(type(dim) is int and dim >= 0 for dim in (self.default, *named.values()))
        if not valid or not all(isinstance(name, str) for name in named):
            raise ConfigurationError(
                f"batch_dim={batch_dim!r} is not a dimension. Give an integer from 0, or a dict from names to those."
            )
        whole = list_of_names("unbatched", unbatched)
        if both := sorted(set(whole) & set(named)):
            raise ConfigurationError(f"{both} are in both batch_dim and unbatched. Keep each name in one of them.")
        self.by_name: dict[str, int | None] = {**named, **dict.fromkeys(whole)}
        self.unused = set(self.by_name)

    def match(self, module_name: str, path: Path) -> str | None:
        """The most specific name that covers this value."""
        if not self.by_name:
            return None
        for end in range(len(path), 0, -1):
            for name in (f"{module_name}.{dotted(path[:end])}", dotted(path[:end]), path[end - 1]):
                if name in self.by_name:
                    self.unused.discard(name)
                    return name
        return None


class BatchDims:
    """One module's batch dimensions: what the user said, what torch's layers define, and what earlier calls showed.

    Shapes alone are ambiguous when a size happens to equal the batch size, as a last short batch's often does. So
    `Scatter` and `Gather` keep here what they have learnt, by the path of each argument or output.

    Attributes:
        fixed_shapes: The shape that a value had when it did not follow the batch size. With it, the value is not cut.
        sample_lists: The lists that have one item for each sample.
        output_dims: The dimension along which an output is joined, or None if none follows the chunks' sizes.
        counts_samples: Whether an integer output is its chunk's size.
    """

    def __init__(self, name: str, module: nn.Module, choices: Choices) -> None:
        self.name = name
        self.module = module
        self.choices = choices
        self.arguments = layers.argument_names(module)
        self.sequence_dim = layers.sequence_batch_dim(module)
        self.fixed_shapes: dict[Path, tuple[int, ...]] = {}
        self.sample_lists: set[Path] = set()
        self.output_dims: dict[Path, int | None] = {}
        self.counts_samples: dict[Path, bool] = {}

    def name_arguments(self, args: tuple, kwargs: dict[str, Any]) -> dict[str, Any]:
        names = [self.arguments[i] if i < len(self.arguments) else str(i) for i in range(len(args))]
        names = [str(i) if name in kwargs else name for i, name in enumerate(names)]
        return {**dict(zip(names, args, strict=True)), **kwargs}

    def is_named(self, path: Path) -> bool:
        return self.choices.match(self.name, path) is not None

    def is_unbatched(self, path: Path) -> bool:
        name = self.choices.match(self.name, path)
        return name is not None and self.choices.by_name[name] is None

    def is_certain(self, path: Path) -> bool:
        """Whether `dim` is known for this value, and not merely the default."""
        return self.sequence_dim is not None or self.is_named(path)

    def dim(self, path: Path, ndim: int) -> int | None:
        """The dimension in which a tensor has its samples, if it has any."""
        name = self.choices.match(self.name, path)
        if name is not None:
            dim = self.choices.by_name[name]
            if dim is not None and 0 < ndim <= dim:
                raise ConfigurationError(
                    f"batch_dim gives dimension {dim} for '{name}', but '{dotted(path)}' of '{self.name}' has only "
                    f"{ndim}. Give that value an entry of its own."
                )
            return dim if ndim else None
        if not ndim:
            return None
        if self.sequence_dim is not None:
            return layers.layer_dim(self.module, self.sequence_dim, self.arguments[0], path, ndim)
        self.choices.unused.discard(self.name)
        dim = self.choices.by_name.get(self.name, self.choices.default)
        if type(self.module).forward in _FEATURES_LAST and dim is not None and dim >= ndim - 1:
            return 0 if ndim > 1 else None
        return dim if dim is None or dim < ndim else 0  # labels and lengths have one dimension in any layout


def list_of_names(option: str, names: Any) -> list[str]:
    listed = list(names) if isinstance(names, Iterable) and not isinstance(names, str | Mapping) else None
    if listed is None or not all(isinstance(name, str) for name in listed):
        raise ConfigurationError(f"{option}={names!r} is not a list of names. Write {option}=['name', ...].")
    return listed
