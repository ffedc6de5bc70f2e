"""The exceptions that the command line reports as a message and an exit `status`, without a traceback."""

from collections.abc import Iterable
from difflib import get_close_matches


class InputError(ValueError):
    """The settings or the data are invalid. The message names the key or the file."""

    status = 2


class TrainingError(RuntimeError):
    """A run failed or was interrupted after it started."""

    status = 1


def build_unknown_name_error(category: str, name: str, known_names: Iterable[str]) -> InputError:
    """Return the error for a `name` of a `category` such as "net", with its closest match among `known_names`."""
    choices = sorted(known_names)
    matches = get_close_matches(name.lower(), choices, n=1)
    if matches:
        return InputError(f"unknown {category} {name!r}; did you mean '{matches[0]}'?")
    hint = "see docs/settings.md" if category == "key" else f"choose from {', '.join(choices)}"
    return InputError(f"unknown {category} {name!r}; {hint}")
