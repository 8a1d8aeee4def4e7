"""Links the system's TensorRT, such as JetPack's, into the virtual environment that runs this script.

    VENV/bin/python link_tensorrt.py [PREFIX]      PREFIX: that of the system's Python, by default /usr

The other system packages stay hidden, since they would take the place of the environment's dependencies.
"""

import site
import sys
import sysconfig
from pathlib import Path


def link_tensorrt(system_prefix: str) -> None:
    target_directory = Path(sysconfig.get_path("purelib"))
    for link in target_directory.glob("tensorrt*"):
        if link.is_symlink():  # From an earlier installation. TensorRT may have moved since.
            link.unlink()
    for source_directory in map(Path, site.getsitepackages([system_prefix])):
        if (source_directory / "tensorrt").is_dir() and not (target_directory / "tensorrt").exists():
            for package in source_directory.glob("tensorrt*"):
                # Without the .dist-info directories, pip never uninstalls the system's files.
                if package.name.isidentifier() and not (target_directory / package.name).exists():
                    (target_directory / package.name).symlink_to(package)
            print(f"Linked TensorRT from {source_directory}.")


if __name__ == "__main__":
    link_tensorrt(sys.argv[1] if len(sys.argv) > 1 else sys.base_prefix)
