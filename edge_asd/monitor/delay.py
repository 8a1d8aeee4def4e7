"""The on-delay and off-delay timer of ISA-18.2, advanced once per second of audio."""

from dataclasses import dataclass


@dataclass
class DelayTimer:
    """Debounces a boolean: `is_on` takes the input's value once it has persisted for the delay."""

    on_delay_s: float
    off_delay_s: float
    is_on: bool = False
    elapsed_s: int = 0

    def update_state(self, value: bool) -> bool:
        """Advance by 1 s and return `is_on`."""
        if value == self.is_on:
            self.elapsed_s = 0
        elif self.elapsed_s >= (self.on_delay_s if value else self.off_delay_s):
            self.is_on, self.elapsed_s = value, 0
        else:
            self.elapsed_s += 1
        return self.is_on
