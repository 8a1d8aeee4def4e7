"""Fits a bank to a section's training clips, and scores its test clips without using their labels."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from edge_asd.audio import RATE_HZ
from edge_asd.audio.files import read_blocks
from edge_asd.detector import score_clip
from edge_asd.errors import EdgeAsdError, InputError
from edge_asd.evaluation.layout import Section
from edge_asd.evaluation.naming import Clip
from edge_asd.models.base import Model
from edge_asd.scoring.bank import Bank
from edge_asd.scoring.fitting.bank import fit_clips
from edge_asd.scoring.references import Reference
from edge_asd.utils.parallel import get_core_count, parallel_map

MIN_CLIP_S = 1


@dataclass
class SectionResult:
    section: Section
    scores: dict[Clip, float] = field(default_factory=dict)
    """For the test clips that could be scored. The threshold is 1."""
    errors: list[str] = field(default_factory=list)


def evaluate_sections(model: Model, sections: Sequence[Section]) -> Iterator[SectionResult]:
    """Yield each section's result, in order. Parallel over sections, or over clips if sections are few."""
    max_workers = get_core_count(model.backend) if len(sections) >= 2 * get_core_count() else 1
    return parallel_map(partial(_evaluate_section, model), sections, max_workers)


def _evaluate_section(model: Model, section: Section) -> SectionResult:
    result = SectionResult(section)
    try:
        bank = fit_clips(model, _build_references(model, section, result.errors))
    except EdgeAsdError as error:
        result.errors.append(f"{section.machine}, {section.name}: {error}")
        return result
    clips = [clip for test_clips in section.tests.values() for clip in test_clips]
    scores = parallel_map(partial(_try_score_clip, model, bank), clips, get_core_count(model.backend))
    for clip, score in zip(clips, scores, strict=True):
        if isinstance(score, InputError):
            result.errors.append(str(score))
        else:
            result.scores[clip] = score
    return result


def _build_references(model: Model, section: Section, errors: list[str]) -> list[Reference]:
    """Decode every training clip first, so that an invalid one goes to `errors` and does not fail the fit."""
    usable_channels: dict[Clip, int] = {}
    channel_counts = parallel_map(_try_count_channels, section.train)
    for clip, channel_count in zip(section.train, channel_counts, strict=True):
        if isinstance(channel_count, InputError):
            errors.append(str(channel_count))
        elif clip.label not in (None, "normal"):
            errors.append(f"{clip.path}: is labelled {clip.label}, but train/ is for normal clips.")
        else:
            usable_channels[clip] = min(channel_count, model.manifest.channels)
    clip_counts = Counter(usable_channels.values())
    majority_channels = 2 if clip_counts[2] > clip_counts[1] else 1
    references = []
    for clip, channel_count in usable_channels.items():
        if channel_count < majority_channels:
            errors.append(f"{clip.path}: has 1 channel, but most training clips have 2 (close and far).")
        else:
            read_clip = partial(read_blocks, clip.path, majority_channels)
            references.append(Reference(str(clip.path), read_clip, target=clip.domain == "target"))
    return references


def _try_count_channels(clip: Clip) -> int | InputError:
    try:
        shapes = [block.shape for block in _read_clip_blocks(clip, None)]
    except InputError as error:
        return error
    return shapes[0][1]


def _try_score_clip(model: Model, bank: Bank, clip: Clip) -> float | InputError:
    try:
        score = score_clip(model, bank, _read_clip_blocks(clip, min(bank.channels, model.manifest.channels)))
    except InputError as error:
        return error
    if not np.isfinite(score):
        return InputError(f"{clip.path}: its score is {score}; expected a finite number.")
    return score


def _read_clip_blocks(clip: Clip, channels: int | None) -> Iterator[np.ndarray]:
    sample_count = 0
    for block in read_blocks(clip.path, channels):
        sample_count += len(block)
        yield block
    if sample_count < MIN_CLIP_S * RATE_HZ:
        raise InputError(
            f"{clip.path}: is too short to score: it lasts {sample_count * 100 // RATE_HZ / 100:g} s, "
            f"and a clip needs {MIN_CLIP_S} s."
        )
