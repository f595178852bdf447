"""What a likelihood term needs to know of a source."""

from typing import Any, Protocol


class Source(Protocol):
    def offset_mas(self, epoch_mjd: Any) -> Any:
        """East and north of the star, along a last axis of two."""

    def flux_in(self, band: str) -> Any:
        """The source's own flux, before any mask."""
