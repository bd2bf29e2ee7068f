"""The limits on what users bring. Each is far above real use, and docs/limits.md lists them."""

from typing import NamedTuple

from onav.support.errors import OnavError


class Limit(NamedTuple):
    most: int
    unit: str

    def check(self, amount: float, what: object) -> None:
        """Refuse `what` if its `amount` is past this limit. Call it before any of it is built."""
        if amount > self.most:
            raise OnavError(f"{what} is {amount:,} {self.unit}, and the limit is {self.most:,}.")


FRAME_SIDE = Limit(8192, "pixels")
LANES = Limit(1024, "lanes")
WORKERS = Limit(1024, "processes")
TEXT = Limit(100_000, "characters")
