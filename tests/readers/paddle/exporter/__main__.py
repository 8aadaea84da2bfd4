"""Exports models with Paddle, and records its answers. Paddle 3 writes PIR programs and Paddle 2 legacy ones.

python3-with-paddle-3 tests/readers/paddle/exporter FOLDER --corpus CORPUS
python3-with-paddle-2 tests/readers/paddle/exporter LEGACY_FOLDER
"""

import argparse
from pathlib import Path

import networks
import paddle
from completion import complete_corpus
from op_graphs import GRAPHS
from recording import export_program


def export(folder, options):
    if options.large:
        networks.export_large(folder, options.large)
        if options.corpus:
            complete_corpus(folder / "completed", options.corpus)
        return
    networks.export_small(folder)
    if options.corpus:
        networks.record_corpus(folder / "corpus", options.corpus)
    paddle.enable_static()
    for graph in GRAPHS:
        export_program(folder / "ops" / graph.__name__, graph)


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("target", type=Path, help="the folder to write")
parser.add_argument("--corpus", type=Path, help="the folder of public models")
parser.add_argument(
    "--large", nargs="+", metavar="NAME", help="export these of paddle.vision instead; NAME_ptq quantises"
)
arguments = parser.parse_args()
export(arguments.target, arguments)
