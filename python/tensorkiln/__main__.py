"""Starts the `kiln` command that ships inside the package."""

import os
import sys
from pathlib import Path


def main() -> None:
    package = Path(__file__).parent
    # NVIDIA's wheels are found through the interpreter's own search path, which the command cannot see.
    wheels = [str(folder) for root in sys.path for folder in sorted(Path(root).glob("nvidia/cu*/lib"))]
    if wheels:
        os.environ["LD_LIBRARY_PATH"] = os.pathsep.join(filter(None, [os.environ.get("LD_LIBRARY_PATH"), *wheels]))
    os.execv(package / "bin" / "kiln", ["kiln", *sys.argv[1:]])


if __name__ == "__main__":
    main()
