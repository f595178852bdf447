"""The error that users can put right themselves."""

import difflib
from collections.abc import Iterable


class InputError(ValueError):
    """Bad input. The message is one line: what was found, what was expected and what to do."""


def unknown_name(kind: str, name: str, known: Iterable[str]) -> InputError:
    """An error for a name that is not among ``known``, suggesting the nearest one."""
    choices = sorted(known)
    nearest = difflib.get_close_matches(name, choices, n=1)
    hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
    return InputError(f"Unknown {kind} {name!r}.{hint} Choose from: {', '.join(choices)}.")
