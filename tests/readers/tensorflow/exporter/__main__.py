"""Exports models with TensorFlow, and records its answers.

python tests/readers/tensorflow/exporter FOLDER [--large]
"""

import argparse
from pathlib import Path

import checked_models
import keras
import op_graphs
import saved_models
import scenario_graphs
from recording import export_graph


def export_small(root):
    for group, graphs in ("ops", op_graphs.GRAPHS), ("scenarios", scenario_graphs.GRAPHS):
        for build in graphs:
            export_graph(root / group / build.__name__, build)
    for export in saved_models.SMALL:
        export(root / export.__name__)
    checked_models.export_all(root)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target", type=Path)
    parser.add_argument("--large", action="store_true", help="export Keras's image classifiers instead")
    arguments = parser.parse_args()
    keras.utils.set_random_seed(0)
    if arguments.large:
        for export in saved_models.LARGE:
            export(arguments.target / export.__name__)
    else:
        export_small(arguments.target)


main()
