"""Infers each recording's role and machine from its path, for `evaluate` and the export commands.

It recognises DCASE task 2 (2020 to 2026), MIMII, ToyADMOS, and directories named after their contents.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

Role = Literal["normal", "noise", "clean", "test", "fault"]
"""normal: for training. test: normal and held out. clean: the machine without background noise."""

_HOLDOUT_FRACTION = 0.2
_MAX_LISTED_DIRECTORIES, _MAX_LISTED_MACHINES = 3, 40
_ROLE_TITLES: dict[Role | None, str] = {
    "normal": "normal",
    "test": "held-out normal",
    "fault": "anomalous",
    "noise": "noise",
    "clean": "clean",
    None: "unlabelled test",
}

# A name that contains one of these words denotes faults, whatever its other words are.
_FAULT_WORDS = {
    *("abnormal", "anomalies", "anomalous", "anomaly", "broken", "damaged", "defect", "defective", "defects"),
    *("failure", "failures", "fault", "faults", "faulty"),
}
# The other words count only in a name that has no unknown word: ToyTrain and test_rig are machines.
_TAG_BY_WORD = {
    **dict.fromkeys((*_FAULT_WORDS, "bad", "ng", "nok"), "anomaly"),
    **dict.fromkeys(("normal", "healthy", "good", "ok"), "normal"),
    **dict.fromkeys(("noise", "noises"), "noise"),
    **dict.fromkeys(("clean", "supplemental"), "clean"),
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("test", "testing"), "test"),
}
_QUALIFIER_WORDS = {
    *("audio", "clips", "data", "files", "recordings", "samples", "set", "sound", "sounds", "wav"),
    *("background", "env", "environmental", "source", "target", "cnt", "ind"),
}
_WORD_PATTERN = re.compile(r"[A-Z]+(?![a-z])|[^\W\d_][^\W\d_A-Z]*")
_NEGATED_FAULT_PATTERN = re.compile(
    r"\b(?:(?:no|non|not|without) (?:{0})|(?:{0}) free)\b".format("|".join(sorted(_FAULT_WORDS)))
)
_LABEL_SUFFIX_PATTERN = re.compile(r"(.+?)[\W_]+([a-z]+)", re.IGNORECASE)
# Anchored at the start, because the attributes at the end of a name can contain any word.
_DCASE_PATTERN = re.compile(
    r"(?:(?P<prefix_label>normal|anomaly)(?:_|\b))?(?:(?P<section>(?:section|id)_\d+)_?)?"
    r"(?:(?P<domain>source|target)_)?(?:(?:train|test)_)?(?:(?P<label>normal|anomaly|noise)(?:_|\b))?"
)
_TOYADMOS_PATTERN = re.compile(r"_case\d+_(?P<condition>normal|ab\d+)_(?:ind|cnt)_(?P<microphone>ch\d)_")


@dataclass(frozen=True)
class Clip:
    """An audio file. machine: "" if there is only one. role: None for an unlabelled test clip."""

    path: Path
    section: str | None
    domain: str | None  # "source" or "target"
    label: str | None  # "normal", "anomaly" or "noise"
    machine: str
    role: Role | None


def classify_files(paths: Iterable[Path], root: Path) -> list[Clip]:
    """Return a clip for each of `paths`, which are `root` or are below it."""
    clips = [_classify_file(path, root) for path in paths]
    machines = {clip.machine for clip in clips if clip.role == "normal"}
    return [_join_fault_to_machine(clip, root, machines) for clip in clips]


def _classify_file(path: Path, root: Path) -> Clip:
    directory_names = path.relative_to(root).parts[:-1]
    directory_tags = [_parse_role_name(name) for name in directory_names]
    tags = _parse_role_name(path.parent.name).intersection(("normal", "anomaly", "noise"))
    tags = tags.union(*directory_tags)
    dcase, toyadmos = _DCASE_PATTERN.match(path.stem.lower()), _TOYADMOS_PATTERN.search(path.stem.lower())
    assert dcase  # Every group is optional.
    if toyadmos:
        tags |= {"normal" if toyadmos["condition"] == "normal" else "anomaly"}
    elif file_label := dcase["prefix_label"] or dcase["label"]:
        tags |= {file_label}
    # The innermost name decides: anomaly_detection/fan/normal/ is normal, and normal/fan_fault/ is not.
    fault_depths = [depth for depth, name in enumerate(directory_names) if _mentions_fault(name)]
    if fault_depths and not (toyadmos or dcase["section"]):
        inner_tags = set().union(*directory_tags[fault_depths[-1] :])
        tags |= set() if inner_tags & {"normal", "noise"} else {"anomaly"}
    if not tags & {"normal", "noise"} and _mentions_fault(path.stem):
        tags |= {"anomaly"}

    role_depths = [depth for depth, name_tags in enumerate(directory_tags) if name_tags]
    if not role_depths and "anomaly" in tags:
        role_depths = fault_depths
    machine_names = [*directory_names[: min(role_depths, default=1)]]
    if toyadmos:  # Each of its four microphones has separate files, and records a different signal.
        machine_names.append(toyadmos["microphone"])
    label = next((tag for tag in ("anomaly", "noise", "normal") if tag in tags), None)
    return Clip(path, dcase["section"], dcase["domain"], label, "/".join(machine_names), _get_role(tags))


def _get_role(tags: set[str]) -> Role | None:
    if "anomaly" in tags:
        return "fault"
    if "noise" in tags:
        return "noise"
    if "test" in tags:
        return "test" if "normal" in tags else None
    return "clean" if "clean" in tags else "normal"


def _split_words(name: str) -> list[str]:
    """Split at case changes and non-letters. A negated fault word, as in fault_free, becomes "normal"."""
    return _NEGATED_FAULT_PATTERN.sub("normal", " ".join(_WORD_PATTERN.findall(name)).lower()).split()


def _parse_role_name(name: str) -> set[str]:
    """Return the tags of a name such as train_normal or AnomalousSound_IND; none if it names a machine."""
    words = set(_split_words(name)) - _QUALIFIER_WORDS
    tags = {_TAG_BY_WORD[word] for word in words} if words <= _TAG_BY_WORD.keys() else set()
    return set() if re.search(r"\d", name) and tags <= {"train", "test"} else tags  # test1 is a test rig.


def _mentions_fault(name: str) -> bool:
    return not _FAULT_WORDS.isdisjoint(_split_words(name))


def _join_fault_to_machine(clip: Clip, root: Path, machines: set[str]) -> Clip:
    """Assign the faults in pump_anomaly/ to the machine pump_normal or pump, if there is one."""
    top_directory = clip.path.relative_to(root).parts[:-1][:1]
    if clip.role != "fault" or clip.machine or not top_directory:
        return clip
    stem = _remove_label_suffix(top_directory[0])
    matches = [machine for machine in machines if _remove_label_suffix(machine) == stem]
    return replace(clip, machine=min(matches, default=""))


def _remove_label_suffix(name: str) -> str:
    match = _LABEL_SUFFIX_PATTERN.fullmatch(name)
    return match[1] if match and _TAG_BY_WORD.get(match[2].lower()) in ("normal", "anomaly") else name


def count_training_clips(normal_count: int) -> int:
    """Return how many of a machine's first normal clips to fit to, if it has no held-out normal clips.

    The last clips are held out, not a random sample, so that the bank lacks their temporal neighbours.
    """
    return normal_count - max(1, round(_HOLDOUT_FRACTION * normal_count))


def describe_roles(clips: Iterable[Clip], root: Path) -> list[str]:
    """Return a line per machine, with the file count and the directories of each role."""
    counts: dict[str, dict[Role | None, Counter[str]]] = defaultdict(lambda: defaultdict(Counter))
    for clip in clips:
        counts[clip.machine][clip.role]["/".join(clip.path.relative_to(root).parts[:-1]) or "."] += 1
    lines = []
    for machine, counts_by_role in list(counts.items())[:_MAX_LISTED_MACHINES]:
        descriptions = [
            f"{directories.total()} {title} in {_format_directories(list(directories))}"
            for role, title in _ROLE_TITLES.items()
            if (directories := counts_by_role.get(role))
        ]
        line = f"Files{f' of {machine}' if machine else ''}: {'; '.join(descriptions)}"
        lines.append("".join(character if character.isprintable() else "?" for character in line))
    if unlisted_count := len(counts) - len(lines):
        lines.append(f"{unlisted_count} more machines are not listed.")
    return lines


def _format_directories(names: list[str]) -> str:
    text = ", ".join(f"{name}/" for name in names[:_MAX_LISTED_DIRECTORIES])
    unlisted_count = len(names) - _MAX_LISTED_DIRECTORIES
    return f"{text} and {unlisted_count} more" if unlisted_count > 0 else text
