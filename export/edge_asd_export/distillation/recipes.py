"""The papers' systems as named recipes, and the settings of a run. This module imports no numeric library."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

LabelSource = Literal["machine", "attributes", "pseudo"]

DEFAULT_CLUSTER_PERCENT = 0.8
# A student costs ten times the embedded model per window. In a fused model, that one still runs each second.
DEFAULT_FUSED_HOP_S = 5
SWEEP_PERCENTS = (0.2, 0.4, 0.8, 1.6, 3.2, 6.4, 12.8)


@dataclass(frozen=True)
class Recipe:
    """A value of `distill --recipe`.

    network: a student ("single", "multi"), the teacher pooled to one "vector", or the teacher's "tokens".
    labels: the classes of discriminative training, or None without it. Attributes and pseudo-labels
        subdivide the machine label.
    """

    description: str
    network: Literal["single", "multi", "vector", "tokens"]
    labels: LabelSource | None = None
    nrft: Literal["never", "if_possible", "always"] = "never"
    noise_aware: bool = False

    @property
    def is_student(self) -> bool:
        return self.network in ("single", "multi")


def _build_label_variants(
    prefix: str, title: str, network: Literal["single", "multi", "vector"]
) -> dict[str, Recipe]:
    return {
        f"{prefix}-machine": Recipe(f"{title}, on machine labels alone", network, "machine"),
        f"{prefix}-gt": Recipe(f"{title}, on the attributes in DCASE file names", network, "attributes"),
        f"{prefix}-pl": Recipe(f"{title}, on pseudo-labels", network, "pseudo"),
        f"{prefix}-nrft": Recipe(f"{title}, on pseudo-labels after NRFT", network, "pseudo", "always"),
    }


_DEFAULT_LABELS = "on pseudo-labels, after NRFT for each machine that has a reference"
RECIPES = {
    "dis-multi": Recipe(f"Dis-multi, {_DEFAULT_LABELS}", "multi", "pseudo", "if_possible"),
    "dis-single": Recipe(f"Dis-single, {_DEFAULT_LABELS}", "single", "pseudo", "if_possible"),
    **_build_label_variants("dis-multi", "Dis-multi", "multi"),
    **_build_label_variants("dis-single", "Dis-single", "single"),
    "raw-ssl": Recipe("The teacher's mean or class token, untrained", "vector"),
    **_build_label_variants("dis-ssl", "The teacher with LoRA and a head", "vector"),
    "original": Recipe("The teacher's tokens, untrained, with RDP, BEAM and VarMin", "tokens"),
    "na": Recipe("Original, with noise-aware layers for the far microphone", "tokens", noise_aware=True),
    "dis": Recipe("Original, fine-tuned with LoRA on pseudo-labels", "tokens", "pseudo"),
    "dis-na": Recipe("NA, fine-tuned with LoRA on pseudo-labels", "tokens", "pseudo", noise_aware=True),
}


@dataclass(frozen=True)
class DistillationSettings:
    """The options of `distill` that affect the model. The field names are stored in a model's provenance.

    A hyperparameter that is None takes the paper's value, with a lower bound for small data sets.
    """

    recipe: str = "dis-multi"
    teacher: str | None = None
    noise: Path | None = None
    clean: Path | None = None
    window_s: float = 10.0
    cluster_percent: float | None = None
    ignore_attributes: bool = False
    nrft_dimensions: int = 16
    steps: int | None = None
    batch_size: int | None = None
    learning_rate: float | None = None
    mixup: float = 0.5
    na_steps: int = 5000
    na_batch_size: int = 16
    ensemble: int = 1
    seed: int = 0
    fuse: bool = False
    hop_s: int | None = None

    def get_hop_s(self) -> int:
        return self.hop_s or (min(DEFAULT_FUSED_HOP_S, int(self.window_s)) if self.fuse else 1)
