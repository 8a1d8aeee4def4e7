"""Runs `edge-asd ARGUMENTS` on copies of STATE_DIR, and kills it one write later on every copy.

Usage: STATE_DIR ARGUMENTS. Prints the name of every copy. On the last one, the command completed.
"""

import itertools
import multiprocessing
import os
import shutil
import signal
import sys

import soundfile

from edge_asd.cli import main


def run_until_write(write_index, arguments):
    call_counter = itertools.count()

    def add_kill_point(function):
        def call_or_kill(*args, **kwargs):
            if next(call_counter) == write_index:
                os.kill(os.getpid(), signal.SIGKILL)
            return function(*args, **kwargs)

        return call_or_kill

    os.fsync, os.replace = add_kill_point(os.fsync), add_kill_point(os.replace)
    soundfile.SoundFile.write = add_kill_point(soundfile.SoundFile.write)
    os.dup2(2, 1)
    main(arguments)


if __name__ == "__main__":
    state_dir, *arguments = sys.argv[1:]
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["edge_asd.control.local"])  # Imported once, for all children.
    for write_index in itertools.count():
        copy_dir = shutil.copytree(state_dir, f"{state_dir}-{write_index}")
        process = context.Process(
            target=run_until_write, args=(write_index, [*arguments, "--state", copy_dir])
        )
        process.start()
        process.join()
        print(copy_dir.rpartition("/")[2], flush=True)
        if process.exitcode != -signal.SIGKILL:
            sys.exit(process.exitcode)
