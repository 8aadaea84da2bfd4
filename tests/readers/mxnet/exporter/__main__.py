"""Exports models with MXNet, and records its answers. Run it with a Python that has MXNet 1.9.1.

python tests/readers/mxnet/exporter FOLDER --corpus CORPUS
"""

import argparse
import multiprocessing
import os
from pathlib import Path

import networks
from op_graphs import GRAPHS, deconvolutions
from recording import export_symbols


def export_without_onednn(folder, graph):
    """oneDNN refuses output padding, and MXNet reads this switch once in a process."""
    os.environ["MXNET_MKLDNN_ENABLED"] = "0"
    export_symbols(folder, graph)


def export(folder, options):
    if options.large:
        networks.export_large(folder, options.large)
        if options.corpus:
            networks.complete_corpus(folder / "completed", options.corpus)
        return
    child = multiprocessing.Process(target=export_without_onednn, args=(folder / "ops/deconvolutions", deconvolutions))
    child.start()
    child.join()
    assert child.exitcode == 0
    for graph in GRAPHS:
        export_symbols(folder / "ops" / graph.__name__, graph)
    networks.export_small(folder)
    if options.corpus:
        networks.export_trained_lenet5(folder / "lenet5", options.corpus / "mnist")
        networks.record_corpus(folder / "corpus", options.corpus)


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("target", type=Path, help="the folder to write")
parser.add_argument("--corpus", type=Path, help="the folder of public models and MNIST")
parser.add_argument("--large", nargs="+", metavar="NAME", help="export these from Gluon's model zoo instead")
arguments = parser.parse_args()
export(arguments.target, arguments)
