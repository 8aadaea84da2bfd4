"""Keras's ResNet50 behind a JPEG decoder: the converted SavedModel beside plain TensorFlow.

python bench/tensorflow_convert.py --precisions fp32 int8 --batches 1 8    # in an environment with TensorFlow
"""

import argparse
import tempfile
import time
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from cpu import print_header, print_row, race, relative_error, speed_up

from tensorkiln.tensorflow import convert


def photos(count: int, seed: int) -> Any:
    """Smooth random pictures of 500 by 375 pixels, as JPEG files."""
    coarse = np.random.default_rng(seed).integers(0, 256, (count, 12, 16, 3))
    return tf.stack([tf.io.encode_jpeg(tf.cast(each, tf.uint8)) for each in tf.image.resize(coarse, (375, 500))])


def export(folder: Path) -> None:
    keras.utils.set_random_seed(0)
    network = keras.applications.ResNet50(weights=None, classifier_activation=None)

    def serve(files: Any) -> Any:
        def decode(file: Any) -> Any:
            return tf.image.resize(tf.io.decode_jpeg(file, 3), (224, 224))

        images = tf.map_fn(decode, files, fn_output_signature=tf.float32)
        return {"logits": network(keras.applications.resnet50.preprocess_input(images))}

    archive = keras.export.ExportArchive()
    archive.track(network)
    archive.add_endpoint("serving_default", serve, [tf.TensorSpec([None], tf.string, "files")])
    archive.write_out(str(folder), verbose=False)


def runner(folder: Path) -> Any:
    model = tf.saved_model.load(str(folder))
    return lambda feeds: model.signatures["serving_default"](**feeds)["logits"].numpy()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--precisions", nargs="+", default=["fp32", "int8"])
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 8])
    parser.add_argument("--seconds", type=float, default=10, help="to time each side for")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        original = Path(scratch, "original")
        export(original)
        plain = runner(original)
        print_header("Precision", "Conversion, s", "Batch", "TensorFlow, ms", "Converted, ms", "Speed-up", "Error")
        for precision in options.precisions:
            data = [photos(4, seed) for seed in range(1, 9)] if precision == "int8" else None
            began = time.perf_counter()
            convert(original, Path(scratch, precision), precision=precision, calibration=data)
            took, ours = time.perf_counter() - began, runner(Path(scratch, precision))
            for batch in options.batches:
                feeds = {"files": photos(batch, 0)}
                error = relative_error(ours(feeds), plain(feeds))
                before, after = race([plain, ours], [feeds], options.seconds)
                print_row(precision, took, batch, before, after, speed_up(after, [before]), error)


if __name__ == "__main__":
    main()
