"""The record of a fit, and its progress bar."""

import math
import time
from typing import Any, Self

_BAR = "{desc}: {percentage:3.0f}%|{bar}| {elapsed}<{remaining}{postfix}"
_SHOWN = ("gap", "objective", "iteration", "method")  # a narrow terminal cuts off the last
_ROUND_OFF = 1e-14  # about where `tol=0` ends


class History:
    """One entry for each iteration. It goes on from `entries` when a fit resumes.

    The bar shows the share of the digits of `tol` that are proven, or without one, that of `max_iter`.
    """

    def __init__(
        self,
        name: str,
        tol: float | None,
        max_iter: int,
        verbose: bool,
        entries: list[dict[str, Any]] | None = None,
    ) -> None:
        self.entries, self._tol, self._max_iter = list(entries or []), tol, max_iter
        self._origin = time.perf_counter() - (self.entries[-1]["time"] if self.entries else 0.0)
        self._bar = None
        if verbose:
            from tqdm.auto import tqdm

            self._bar = tqdm(desc=name, total=1.0, initial=self._share_done(), bar_format=_BAR, miniters=0)

    def add(self, figures: dict[str, Any]) -> None:
        own = {"iteration": len(self.entries) + 1, "time": time.perf_counter() - self._origin}
        self.entries.append(entry := own | figures | own)
        if self._bar is not None:
            self._bar.set_postfix({name: entry[name] for name in _SHOWN if name in entry}, refresh=False)
            self._bar.update(max(0.0, self._share_done() - self._bar.n))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: Any) -> None:
        if self._bar is not None:
            self._bar.close()

    def _share_done(self) -> float:
        if self._tol is None:
            return min(1.0, len(self.entries) / self._max_iter)
        gap = self.entries[-1].get("gap", 1.0) if self.entries else math.inf
        if gap <= (tol := max(self._tol, _ROUND_OFF)):
            return 1.0
        return math.log(gap) / math.log(tol) if gap < 1 else 0.0
