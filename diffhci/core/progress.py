"""Progress bars, shown only in a terminal or a notebook."""

from collections.abc import Iterable

import rich.console
import rich.progress

console = rich.console.Console(stderr=True, markup=False, highlight=False)


def track[T](items: Iterable[T], description: str, total: int | None = None) -> Iterable[T]:
    """Iterate over ``items`` under a bar that disappears at the end."""
    visible = console.is_terminal or console.is_jupyter
    return rich.progress.track(items, description, total=total, console=console, transient=True, disable=not visible)
