"""Groups the clips of a data set into sections, each with training and test clips."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field, replace
from pathlib import Path

from edge_asd.audio.files import find_audio
from edge_asd.errors import EdgeAsdError
from edge_asd.evaluation.naming import Clip, Role, classify_files, count_training_clips, describe_roles

_TEST_DIRECTORIES = ("test", "source_test", "target_test")  # 2021 has one directory for each domain.
_MAX_DEPTH = 4  # The official download is dev_data/raw/<machine>/train.
_DEFAULT_SECTION = "section_00"
_TEST_ROLE_BY_LABEL: dict[str | None, Role] = {"normal": "test", "anomaly": "fault"}


@dataclass
class Section:
    """The training and test clips of one bank."""

    machine: str
    name: str
    train: list[Clip] = field(default_factory=list)
    # Keyed by the part of the result file's name that follows the machine, such as "section_00_test".
    tests: dict[str, list[Clip]] = field(default_factory=lambda: defaultdict(list))
    # If set, result files list paths relative to it: MIMII's normal and abnormal clips share file names.
    base_directory: Path | None = None

    def get_clip_name(self, clip: Clip) -> str:
        return (
            clip.path.relative_to(self.base_directory).as_posix() if self.base_directory else clip.path.name
        )


def find_sections(root: Path) -> list[Section]:
    """Return every section that has test clips. `root` is a machine's directory or an ancestor of it.

    Without DCASE's train/ and test/ directories, each machine with normal clips and faults is a section.
    """
    if not root.is_dir():
        raise EdgeAsdError(f"{root} is not a directory.")
    directories = _find_machine_directories(root, _MAX_DEPTH)
    sections = [section for directory in directories for section in _list_sections(directory)]
    sections = sections or _split_machines(root)
    if not sections:
        raise EdgeAsdError(
            f"{root} contains no test clips. Expected <machine>/train/*.wav and <machine>/test/*.wav in it, "
            "or directories of normal and anomalous clips, such as <machine>/normal and <machine>/abnormal."
        )
    test_counts = Counter((section.machine, test_name) for section in sections for test_name in section.tests)
    (machine, test_name), count = test_counts.most_common(1)[0]
    if count > 1:
        raise EdgeAsdError(
            f"{root} contains {count} directories named {machine} with {test_name}, whose result files would "
            "overwrite each other. Evaluate one data set at a time."
        )
    return sections


def _find_machine_directories(directory: Path, max_depth: int) -> list[Path]:
    has_tests = any((directory / name).is_dir() for name in _TEST_DIRECTORIES)
    if has_tests and not (directory / "test/test").is_dir():
        return [directory]
    children = sorted(path for path in directory.glob("[!.]*") if path.is_dir()) if max_depth else []
    return [path for child in children for path in _find_machine_directories(child, max_depth - 1)]


def _list_clips(directory: Path) -> list[Clip]:
    return classify_files((path for path in find_audio([directory]) if path != directory), directory)


def _get_directory_name(directory: Path) -> str:
    return directory.name if directory.name not in ("", "..") else directory.resolve().name


def _split_machines(root: Path) -> list[Section]:
    """Return a section per machine. Without held-out normal clips, its last normal clips are held out."""
    clips_by_machine: dict[str, list[Clip]] = defaultdict(list)
    for clip in _list_clips(root):
        clips_by_machine[clip.machine].append(clip)
    sections = []
    for machine, clips in clips_by_machine.items():
        train, held_out, faults = (
            [clip for clip in clips if clip.role == role] for role in ("normal", "test", "fault")
        )
        if train and faults:
            if not held_out:
                train_count = count_training_clips(len(train))
                train, held_out = train[:train_count], train[train_count:]
            tests = {
                f"{_DEFAULT_SECTION}_test": [replace(clip, label="normal") for clip in held_out] + faults
            }
            name = machine.replace("/", "_") or _get_directory_name(root)
            sections.append(Section(name, _DEFAULT_SECTION, train, tests, root))
    return sections


def describe_sections(sections: list[Section], root: Path) -> list[str]:
    """Return a line per section, which states the role in which each directory's files are used."""
    clips = []
    for section in sections:
        name = f"{section.machine} {section.name}"
        clips += [replace(clip, machine=name) for clip in section.train if clip.role == "normal"]
        clips += [
            replace(clip, machine=name, role=_TEST_ROLE_BY_LABEL.get(clip.label))
            for test_clips in section.tests.values()
            for clip in test_clips
        ]
    return describe_roles(clips, root)


def _list_sections(directory: Path) -> list[Section]:
    machine = _get_directory_name(directory)
    train_clips = _list_clips(directory / "train")
    sections: dict[str, Section] = {}
    for test_directory in _TEST_DIRECTORIES:
        for test_clip in _list_clips(directory / test_directory):
            name = test_clip.section or _DEFAULT_SECTION
            if name not in sections:
                section_clips = [clip for clip in train_clips if clip.section in (name, None)]
                sections[name] = Section(machine, name, section_clips)
            test_name = name if name.startswith("id_") else f"{name}_{test_directory}"
            sections[name].tests[test_name].append(test_clip)
    for test_clips in (clips for section in sections.values() for clips in section.tests.values()):
        name, count = Counter(clip.path.name for clip in test_clips).most_common(1)[0]
        if count > 1:
            raise EdgeAsdError(
                f"{directory} has {count} test clips named {name}, but the result files list clips by name. "
                "Rename them; the prefix normal_ or anomaly_ sets the label."
            )
    return [sections[name] for name in sorted(sections)]
