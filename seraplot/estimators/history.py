"""The record of a fit, and its progress bar."""

import time
from typing import Any, Self


class History:
    """One entry for each iteration. It goes on from `entries` when a fit resumes."""

    def __init__(
        self, name: str, unit: str, total: int, verbose: bool, entries: list[dict[str, Any]] | None = None
    ) -> None:
        self.entries = list(entries or [])
        self._origin = time.perf_counter() - (self.entries[-1]["time"] if self.entries else 0.0)
        self._bar = None
        if verbose:
            from tqdm.auto import tqdm

            self._bar = tqdm(desc=name, unit=unit, total=total, initial=len(self.entries))

    def add(self, **figures: float) -> None:
        self.entries.append(
            {"iteration": len(self.entries) + 1, "time": time.perf_counter() - self._origin, **figures}
        )
        if self._bar is not None:
            self._bar.set_postfix({name: f"{value:.6g}" for name, value in figures.items()}, refresh=False)
            self._bar.update()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: Any, *_: Any) -> None:
        if self._bar is not None:
            if error is None:  # `total` was only a bound
                self._bar.total = len(self.entries)
            self._bar.close()
