"""The client side of the commands that upload files: calibration from files, and bank import."""

import dataclasses
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import cast

import numpy as np

from edge_asd.audio.channels import select_channels
from edge_asd.audio.files import find_audio, probe_audio, read_blocks
from edge_asd.banks.results import IngestResult
from edge_asd.config.channel_layout import ChannelLayout
from edge_asd.config.schema import Config
from edge_asd.control.client import run_command, select_machine_id
from edge_asd.control.protocol import MAX_CHUNK_BYTES
from edge_asd.control.results import MultiImportResult
from edge_asd.errors import EdgeAsdError, InputError
from edge_asd.store.archive import ArchiveReader, Contents
from edge_asd.utils.parallel import prefetch_items
from edge_asd.utils.progress import ProgressCallback


def calibrate_files(
    config: Config,
    paths: Iterable[Path | str],
    kind: str = "normal",
    name: str | None = None,
    replace: bool = False,
    on_progress: ProgressCallback | None = None,
) -> IngestResult:
    """Add audio files to the bank. Invalid files are skipped, and listed in the result's `problems`."""
    machine_id, audio_infos, problems = select_machine_id(config), [], []
    layout = ChannelLayout.from_config(config)
    for path in find_audio(paths):
        try:
            info = probe_audio(path)
            columns = select_channels(path, info.channels, None, layout.get_channel_map(path))
            audio_infos.append(dataclasses.replace(info, channels=len(columns)))
        except InputError as error:
            problems.append(str(error))
    if not audio_infos:
        raise EdgeAsdError("\n".join(["Nothing was learned.", *problems]))

    def read_file(file_index: int) -> Iterator[bytes]:
        info = audio_infos[file_index]
        blocks = read_blocks(info.path, info.channels, layout.get_channel_map(info.path))
        for block in prefetch_items(blocks):
            yield from (
                piece.tobytes() for piece in np.array_split(block, 1 + block.nbytes // MAX_CHUNK_BYTES)
            )

    uploads = [
        {"source": str(info.path), "channels": info.channels, "duration_s": info.duration_s}
        for info in audio_infos
    ]
    request = {
        "command": "calibrate",
        "machine": machine_id,
        "kind": kind,
        "name": name,
        "replace": replace,
        "files": uploads,
    }
    try:
        result = cast(IngestResult, run_command(config, request, on_progress, read_file=read_file))
    except EdgeAsdError as error:
        if not problems:
            raise
        combined_error = EdgeAsdError("\n".join([str(error), *problems]))
        combined_error.exit_code = error.exit_code
        raise combined_error from error
    return dataclasses.replace(result, problems=(*problems, *result.problems))


def import_archive(
    config: Config, path: Path, source_machine_id: str | None, on_progress: ProgressCallback | None = None
) -> IngestResult | MultiImportResult:
    """Import banks into the machines with the same ids.

    Faults, and the bank of `source_machine_id`, are imported into the selected machine instead.
    """
    results, problems = [], []
    with ArchiveReader(path) as archive:
        contents = archive.contents
        sources_by_target = _plan_import(config, path, contents, source_machine_id)
        for target_id, source_ids in sources_by_target.items():
            try:
                results.append(_import_machine(config, target_id, archive, source_ids, path, on_progress))
            except EdgeAsdError as error:
                if len(sources_by_target) == 1:
                    raise
                problems.append(f"{target_id}: {error}")
    if not results:
        raise EdgeAsdError("\n".join(problems))
    problems += [problem for result in results for problem in result.problems]
    notes = [note for result in results for note in result.notes]
    if not source_machine_id and not contents.faults_only:
        notes += [
            f"The bank of {machine_id!r} was not imported: it is not among the selected machines."
            for machine_id in contents.machines
            if machine_id not in sources_by_target
        ]
    if len(sources_by_target) == 1:
        return dataclasses.replace(results[0], problems=tuple(problems), notes=tuple(notes))
    reason = ".\n".join(result.reason for result in results)
    return MultiImportResult(tuple(results), reason, tuple(problems), tuple(notes))


def _plan_import(
    config: Config, path: Path, contents: Contents, source_machine_id: str | None
) -> dict[str | None, list[str]]:
    """Map the id of each target machine to the ids of the exported machines that it imports."""
    exported_ids = ", ".join(map(ascii, contents.machines)) or "no machine"
    if source_machine_id is not None:
        if source_machine_id not in contents.machines:
            raise EdgeAsdError(
                f"--from: {path} has no machine {source_machine_id!r}. It contains {exported_ids}."
            )
        return {select_machine_id(config): [source_machine_id]}
    if contents.faults_only:
        return {select_machine_id(config): list(contents.machines)}
    matching_ids = [machine.id for machine in config.machines if machine.id in contents.machines]
    if not matching_ids:
        configured_ids = ", ".join(repr(machine.id) for machine in config.machines)
        raise EdgeAsdError(
            f"{path} contains {exported_ids}, but the config has {configured_ids}. Pass the matching "
            "--config, or import the bank of another machine with --from ID."
        )
    return {machine_id: [machine_id] for machine_id in matching_ids}


def _import_machine(
    config: Config,
    target_id: str | None,
    archive: ArchiveReader,
    source_ids: list[str],
    path: Path,
    on_progress: ProgressCallback | None,
) -> IngestResult:
    members = [
        (source_id, recording)
        for source_id in source_ids
        for recording in archive.contents.machines[source_id]
    ]

    def read_file(file_index: int) -> Iterator[bytes]:
        return archive.read_chunks(*members[file_index])

    request = {
        "command": "import",
        "machine": target_id,
        "source": str(path),
        "faults_only": archive.contents.faults_only,
        "recordings": [recording.model_dump() for _, recording in members],
    }
    return cast(IngestResult, run_command(config, request, on_progress, read_file=read_file))
