"""The `distill` pipeline: decode the recordings, assign labels, train, export and validate."""

import copy
from collections.abc import Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from edge_asd.audio.files import find_audio
from edge_asd.errors import EdgeAsdError
from edge_asd.evaluation.naming import Role
from edge_asd.models.base import Model
from edge_asd.models.loader import load_model
from edge_asd.utils.files import commit_file
from edge_asd.utils.progress import print_status
from edge_asd_export import students
from edge_asd_export.corpus import Corpus, load_corpus
from edge_asd_export.distillation.denoising import train_noise_aware_layers
from edge_asd_export.distillation.discriminative import build_schedule, train_classifier
from edge_asd_export.distillation.features import FeatureExtractor
from edge_asd_export.distillation.labels import ClassLabels, assign_labels, validate_recipe
from edge_asd_export.distillation.recipes import RECIPES, SWEEP_PERCENTS, DistillationSettings
from edge_asd_export.network import Network
from edge_asd_export.packaging import Report, package, resolve_model_directory
from edge_asd_export.sources import Source
from edge_asd_export.teachers.encoder import Encoder
from edge_asd_export.teachers.loader import load_teacher
from edge_asd_export.teachers.lora import LoraNetwork
from edge_asd_export.teachers.noise_aware import NoiseAwareEncoder
from edge_asd_export.training import distributed
from edge_asd_export.workspace import SCRATCH_SUFFIX, compute_digest, open_workspace

_PATH_SETTINGS = ("teacher", "noise", "clean")  # Omitted from the provenance: a model may leave the site.


class PooledEncoder(Network):
    """Raw-SSL: an encoder's class token or, if it has none, its mean token."""

    scoring: Mapping[str, Any] = {"distance": "euclidean", "rescaling": "smote"}

    def __init__(self, encoder: Encoder) -> None:
        super().__init__()
        self.encoder, self.inputs, self.window_s = encoder, encoder.inputs, encoder.window_s

    def forward(self, *features: Tensor) -> Tensor:
        tokens = self.encoder.encode_tokens(*features)
        return tokens[:, 0] if self.encoder.has_class_token else tokens.mean(1)


def run_distillation(
    recordings: Path,
    output_directory: Path,
    settings: DistillationSettings,
    precision: str = "fp32",
    sweep: bool = False,
) -> tuple[list[Report], list[str]]:
    """Return a report per model written (on rank 0 only), and a message per skipped file.

    sweep: write a model for each cluster ratio into a subdirectory of `output_directory`.
    """
    recipe = RECIPES[settings.recipe]
    if (sweep or settings.cluster_percent) and recipe.labels != "pseudo":
        raise EdgeAsdError(
            f"{'--sweep' if sweep else '--cluster-percent'} needs a recipe with pseudo-labels, but "
            f"--recipe {settings.recipe} has none, so it has no cluster ratio."
        )
    _validate_runtime_settings(settings)
    with open_workspace(output_directory, {}) as work_directory:
        teacher = _load_compatible_teacher(settings)
        reference_paths: dict[Role, Path | None] = {"noise": settings.noise, "clean": settings.clean}
        extra_sources = [
            Source(file_path, role)
            for role, path in reference_paths.items()
            if path
            for file_path in find_audio([path])
        ]
        channels = 2 if recipe.noise_aware else None
        corpus = load_corpus(
            recordings, work_directory, settings.window_s, channels, extra_sources=extra_sources
        )
        validate_recipe(corpus, settings)
        run = DistillationRun(corpus, teacher, settings, work_directory)
        if sweep:
            reports = run.sweep_cluster_ratios(output_directory, precision)
        else:
            reports = run.train_and_export(settings, output_directory, precision)
    return reports, corpus.problems


def _validate_runtime_settings(settings: DistillationSettings) -> None:
    if settings.get_hop_s() > settings.window_s:
        raise EdgeAsdError(
            f"--hop-s is {settings.hop_s}, expected at most --window-s ({settings.window_s:g}): "
            "the audio between windows would not be scored."
        )
    if settings.fuse and not RECIPES[settings.recipe].is_student:
        raise EdgeAsdError(
            f"--fuse needs a dis-single or dis-multi recipe, but --recipe is {settings.recipe}."
        )
    if settings.fuse and settings.window_s % 1:
        raise EdgeAsdError(
            f"--fuse needs a whole number of seconds, but --window-s is {settings.window_s:g}."
        )


def _load_compatible_teacher(settings: DistillationSettings) -> Model | Encoder:
    """Load the teacher. Raise EdgeAsdError if the recipe cannot use it, or cannot use `window_s`."""
    recipe, source = RECIPES[settings.recipe], settings.teacher or "embedded"
    if recipe.is_student:
        students.validate_window_duration(settings.window_s)
    if model_directory := resolve_model_directory(source):
        if not recipe.is_student:
            raise EdgeAsdError(
                f"--recipe {settings.recipe} needs a pretrained encoder, but the teacher ({source}) is an "
                "edge-asd model. Give --teacher a checkpoint of BEATs, EAT or Dasheng, "
                "or a Hugging Face name."
            )
        return load_model(model_directory, backend="cpu")
    teacher = load_teacher(source, settings.window_s)
    if recipe.noise_aware:
        with torch.device("meta"):
            NoiseAwareEncoder(teacher)  # Raises for an unsupported encoder, and allocates no weights.
    return teacher


class DistillationRun:
    """Caches each stage's results under a digest of all its inputs, so a stale result is never reused."""

    def __init__(
        self, corpus: Corpus, teacher: Model | Encoder, settings: DistillationSettings, work_directory: Path
    ) -> None:
        self.corpus, self.teacher, self.settings = corpus, teacher, settings
        self.recipe = RECIPES[settings.recipe]
        if isinstance(teacher, Model):
            self.teacher_provenance = {"source": teacher.manifest.name, "fingerprint": teacher.fingerprint}
        else:
            self.teacher_provenance = teacher.provenance
        cache_key = compute_digest([corpus.digest, self.teacher_provenance, settings.window_s])
        self.cache_directory = work_directory / cache_key

    def sweep_cluster_ratios(self, output_directory: Path, precision: str) -> list[Report]:
        staging_directory = self.cache_directory / f"sweep{SCRATCH_SUFFIX}"
        reports, seen_classes = [], set()
        for percent in SWEEP_PERCENTS:
            settings, name = replace(self.settings, cluster_percent=percent), f"{percent:g}-percent"
            classes = self._compute_labels(settings, *self._prepare_teacher(settings.seed)).classes.tobytes()
            if classes in seen_classes:
                print_status(f"{percent:g} % gives the same classes as a smaller ratio")
                continue
            seen_classes.add(classes)
            print_status(f"Cluster ratio {percent:g} %")
            staged_reports = self.train_and_export(settings, staging_directory / name, precision)
            reports += [replace(report, model=str(output_directory / name)) for report in staged_reports]
        if reports:
            commit_file(staging_directory, output_directory.resolve())
        return reports

    def train_and_export(
        self, settings: DistillationSettings, output_directory: Path, precision: str
    ) -> list[Report]:
        """Return one report on rank 0, and none on other ranks."""
        member_count = settings.ensemble if self.recipe.labels or self.recipe.noise_aware else 1
        members = [self.train_member(settings, index) for index in range(member_count)]
        if distributed.get_rank() > 0:
            return []
        provenance = {
            "settings": {key: value for key, value in asdict(settings).items() if key not in _PATH_SETTINGS},
            "teacher": self.teacher_provenance,
            "recordings": self.corpus.get_provenance(),
            "labels": members[0][1],
        }
        report = package(
            [network for network, _ in members],
            output_directory,
            self.corpus.normal,
            name=settings.recipe,
            precision=precision,
            provenance=provenance,
            hop_s=settings.get_hop_s(),
            fuse=settings.fuse,
        )
        return [report]

    def train_member(
        self, settings: DistillationSettings, member_index: int = 0
    ) -> tuple[Network, dict[str, str]]:
        """Train one network of the ensemble. Return it with a description of each machine's labels."""
        seed = settings.seed + member_index
        teacher, teacher_key = self._prepare_teacher(seed)
        if not self.recipe.labels:
            assert isinstance(teacher, Encoder)
            return PooledEncoder(teacher) if self.recipe.network == "vector" else teacher, {}
        labels = self._compute_labels(settings, teacher, teacher_key)
        if member_index == 0 or self.recipe.noise_aware:
            for machine, description in labels.descriptions.items():
                print_status(f"Labels of {machine}: {description}")

        torch.manual_seed(seed)
        network: Network
        if self.recipe.network == "multi":
            network = students.build_dis_multi(settings.window_s)
        elif self.recipe.network == "single":
            network = students.build_dis_single(settings.window_s)
        else:
            assert isinstance(teacher, Encoder)
            network = LoraNetwork(copy.deepcopy(teacher), keep_head=self.recipe.network == "vector")
        clips, classes = self.corpus.normal, labels.classes
        schedule = build_schedule(len(clips), settings, seed)
        checkpoint_key = compute_digest(
            [self.recipe.network, teacher_key, classes.tolist(), settings.mixup, schedule]
        )
        checkpoint_path = self.cache_directory / f"{checkpoint_key}.pt"
        title = f"Training member {member_index + 1}" if settings.ensemble > 1 else "Training"
        train_classifier(network, clips, classes, settings, seed, checkpoint_path, title)
        return network.merge_lora() if isinstance(network, LoraNetwork) else network, labels.descriptions

    def _prepare_teacher(self, seed: int) -> tuple[Model | Encoder, str]:
        """Return the teacher, with trained noise-aware layers if the recipe has them, and its cache key."""
        if not self.recipe.noise_aware:
            return self.teacher, "teacher"
        assert isinstance(self.teacher, Encoder)
        teacher_key = f"na-{compute_digest([self.settings.na_steps, self.settings.na_batch_size, seed])}"
        checkpoint_path = self.cache_directory / f"{teacher_key}.pt"
        teacher = train_noise_aware_layers(self.teacher, self.corpus, self.settings, seed, checkpoint_path)
        return teacher, teacher_key

    def _compute_labels(
        self, settings: DistillationSettings, teacher: Model | Encoder, teacher_key: str
    ) -> ClassLabels:
        per_band = self.recipe.network == "tokens"
        feature_directory = self.cache_directory / f"{teacher_key}-{'bands' if per_band else 'mean'}"
        extractor = FeatureExtractor(teacher, feature_directory, per_band)
        return distributed.run_on_rank_zero(lambda: assign_labels(self.corpus, settings, extractor))
