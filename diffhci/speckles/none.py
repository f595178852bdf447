"""No subtraction, for images from which another tool has already removed the star."""

from collections.abc import Callable
from typing import Any


class AlreadySubtracted:
    strength_name, strengths, smooth = "rank", (0,), True

    def __call__(self, data: Any) -> Callable[[int], Any]:
        return lambda strength: data
