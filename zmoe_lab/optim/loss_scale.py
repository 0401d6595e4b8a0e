"""The loss scale: a factor on the loss that keeps small fp16 gradients from rounding to zero."""

from collections.abc import Mapping
from typing import Any


class LossScaler:
    """A dynamic scale halves when gradients overflow, and doubles after `window` steps with no overflow.

    The first `hysteresis` - 1 overflows leave the scale as it is, and each later one halves it. That count
    starts again when the scale doubles or, with `consecutive_hysteresis`, after any step with no overflow.
    """

    def __init__(
        self,
        initial: float = 1.0,
        dynamic: bool = False,
        window: int = 1000,
        hysteresis: int = 2,
        consecutive_hysteresis: bool = False,
        minimum: float = 1.0,
    ) -> None:
        if not (initial > 0 and minimum > 0 and window >= 1):
            raise ValueError(f"Loss scaling needs positive values, not {initial=}, {minimum=}, {window=}")
        self.scale = float(initial)
        self.dynamic = dynamic
        self.window = window
        self.hysteresis = hysteresis
        self.consecutive_hysteresis = consecutive_hysteresis
        self.minimum = float(minimum)
        self._allowance = hysteresis
        self._good_steps = 0  # since the last overflow

    def update(self, overflow: bool) -> None:
        """Call once per optimizer step, skipped or not, with the same `overflow` on every rank."""
        if not self.dynamic:
            return
        if overflow:
            self._back_off()
            return
        # As in DeepSpeed, the first good step after an overflow does not count towards the window.
        window_is_full = self._good_steps > 0 and self._good_steps % self.window == 0
        if window_is_full:
            self.scale *= 2
        if window_is_full or self.consecutive_hysteresis:
            self._allowance = self.hysteresis
        self._good_steps += 1

    def _back_off(self) -> None:
        if self._allowance > 1:
            self._allowance -= 1
        elif self.scale > self.minimum:
            self.scale = max(self.scale / 2, self.minimum)
        else:
            raise FloatingPointError(
                f"Gradients are still not finite at the minimum loss scale, {self.minimum:g}, so scaling is "
                "not the cause: the model itself gives inf or NaN. Check the data, lower the learning rate, "
                "or use bf16, which has fp32's range."
            )
        self._good_steps = 0

    def state_dict(self) -> dict[str, Any]:
        return {"scale": self.scale, "allowance": self._allowance, "good_steps": self._good_steps}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        loaded = float(state["scale"]), int(state["allowance"]), int(state["good_steps"])
        if self.dynamic:  # a static scale belongs to the config, whatever the saved run used
            self.scale, self._allowance, self._good_steps = loaded
