"""Exceptions for invalid input, which the command line prints without a traceback, and message formatting."""

from collections.abc import Iterable
from difflib import get_close_matches
from pathlib import PurePath


class RoadbenchError(Exception):
    """The base class of errors that the user can correct; the message says how."""


class GraphError(RoadbenchError, ValueError):
    """Nodes and edges that are not a valid road graph."""


class FormatError(RoadbenchError, ValueError):
    """A file that cannot be read or written."""


class ProtocolError(RoadbenchError, ValueError):
    """An unknown protocol, or a metric that the protocol lacks."""


class SettingsError(RoadbenchError, ValueError):
    """An unknown setting, or an invalid value."""


class DatasetError(RoadbenchError, ValueError):
    """Data that is missing, or has an unexpected layout."""


class PluginError(RoadbenchError):
    """A method or dataset that is unknown or cannot be loaded."""


class RunError(RoadbenchError):
    """A run that cannot be started, finished or opened."""


class MethodError(RunError):
    """A method that failed in training or on a tile. Its run is recorded as failed."""


def format_unknown_name(kind: str, name: str, choices: Iterable[str]) -> str:
    """Format the message for a `name` that is not in `choices`, suggesting the closest match."""
    sorted_choices = sorted(choices)
    matches = get_close_matches(name.lower(), sorted_choices, n=1)
    hint = f" Did you mean {matches[0]!r}?" if matches else ""
    return f"Unknown {kind} {name!r}.{hint} Choose from: {', '.join(sorted_choices) or 'none available'}."


def format_exception(error: BaseException) -> str:
    """Format `error` with its type, its message, and its innermost frame outside site-packages."""
    if isinstance(error, RoadbenchError):
        return str(error).rstrip(".")
    import traceback

    frames = traceback.extract_tb(error.__traceback__)
    user_frames = [frame for frame in frames[1:] if "site-packages" not in frame.filename and frame.filename[0] != "<"]
    location = "".join(f", at {PurePath(frame.filename).name}:{frame.lineno}" for frame in user_frames[-1:])
    return f"{type(error).__name__}: {error}{location}"


def format_truncated_list(names: Iterable[object], limit: int = 12) -> str:
    """Join the first `limit` of `names` with commas, followed by the count of the rest."""
    texts = [str(name) for name in names]
    suffix = f" and {len(texts) - limit} more" if len(texts) > limit else ""
    return ", ".join(texts[:limit]) + suffix
