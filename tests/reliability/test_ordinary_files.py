"""Text, folders, paths and locales as people have them. tests/cli/test_data_files.py has the arrays and images."""

import os
import shutil
import subprocess
import sys
import zipfile

import numpy as np
import onnx
import pytest
from onnx_models import normal, parse
from PIL import Image

import tensorkiln

MODEL = parse(
    "g (float[n, 8] x) => (float[n, 8] y) { a = MatMul(x, w)  y = LeakyRelu<alpha = 0.25>(a) }", w=normal(8, 8)
)
AS_SAVED = {
    "BOM": lambda text: "\ufeff" + text,
    "CRLF": lambda text: text.replace("\n", "\r\n"),
    "CR": lambda text: text.replace("\n", "\r"),
    "blank lines": lambda text: "\n" + text.replace("\n", "\n \n"),
    "blanks": lambda text: text.replace("\n", " \t\n  "),
    "no last newline": str.rstrip,
}


@pytest.fixture(params=AS_SAVED)
def save(request, tmp_path):
    def write(text):
        (tmp_path / "saved").write_bytes(AS_SAVED[request.param](text).encode())
        return tmp_path / "saved"

    return write


def int8(model=MODEL, **settings):
    return tensorkiln.build(model, device="cpu", precision="int8", calibrator="minmax", **settings)


def test_labels(kiln, lenet, lenet_engine, images, lenet_logits, tmp_path, save):
    labels = ["é", *(lenet / "classes.txt").read_text().splitlines()[1:]]
    np.save(tmp_path / "x.npy", images[:1])
    path = save("\n".join(labels) + "\n")
    (best,) = kiln.json("run", lenet_engine, "-i", tmp_path / "x.npy", "--labels", path, "--top-k", 10)["top_k"]
    assert [each["label"] for each in best] == [labels[index] for index in np.argsort(-lenet_logits[0])]


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "cp1252"])
def test_labels_in_another_encoding_are_refused(kiln, lenet, lenet_engine, tmp_path, encoding):
    (tmp_path / "labels").write_text("é\n" * 10, encoding)
    done = kiln("run", lenet_engine, "-i", lenet / "test_images.npz", "--labels", tmp_path / "labels", status=1)
    assert "save it as UTF-8" in done.stderr


def test_settings(save):
    text = '{\n"tolerance": 0.5, // of the output\n"outputs": ["é"]\n}\n'
    assert tensorkiln.Config.from_json(save(text)) == tensorkiln.Config(tolerance=0.5, outputs=["é"])


def test_a_calibration_cache(tmp_path, save):
    int8(calibration=normal(16, 8), calibration_cache=tmp_path / "cache")
    expected = int8(calibration_cache=tmp_path / "cache").serialize()
    assert int8(calibration_cache=save((tmp_path / "cache").read_text())).serialize() == expected


def test_stray_files_in_a_calibration_folder(lenet, images, tmp_path, caplog):
    for index, image in enumerate(images[:4, 0]):
        Image.fromarray(image.astype(np.uint8)).save(tmp_path / f"photo {index}.PNG")
    expected = int8(lenet / "lenet5.onnx", calibration=tmp_path, preprocess="scale=1").serialize()
    for name, contents in {
        "README": b"photos",
        "Thumbs.db": b"\xd0\xcf",
        "empty.jpg": b"",
        "._photo 0.PNG": b"\0",
    }.items():
        (tmp_path / name).write_bytes(contents)
    with zipfile.ZipFile(tmp_path / "notes.xlsx", "w") as archive:
        archive.writestr("sheet.xml", "")
    (tmp_path / "nothing").mkdir()
    (tmp_path / "gone.png").symlink_to("missing")
    assert int8(lenet / "lenet5.onnx", calibration=tmp_path, preprocess="scale=1").serialize() == expected
    assert "4 files" in caplog.text


@pytest.fixture(scope="module", params=["C", "de_DE.UTF-8", "de_DE.ISO-8859-1"])
def locale(request, tmp_path_factory):
    """The environment of a process in which Python too goes by the locale."""
    name, folder = request.param, tmp_path_factory.mktemp("locales")
    if name != "C":
        if not (shutil.which("localedef") and os.path.isdir("/usr/share/i18n/locales")):
            pytest.skip("the system has no locale sources")
        # German numbers alone: its rules for sorting take seconds to compile.
        (folder / "source").write_text(
            "".join(
                f'LC_{part}\ncopy "{source}"\nEND LC_{part}\n'
                for part, source in [("NUMERIC", "de_DE"), ("CTYPE", "POSIX"), ("COLLATE", "POSIX")]
            )
        )
        compile_it = ["localedef", "-c", "-i", folder / "source", "-f", name.partition(".")[2], folder / name]
        subprocess.run(compile_it, capture_output=True, check=False)  # It warns of the parts that are left out.
    return os.environ | {"LC_ALL": name, "LOCPATH": str(folder), "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}


SCRIPT = """
import locale, pathlib, sys, numpy, tensorkiln
name = locale.setlocale(locale.LC_ALL, "")
assert name == "C" or locale.localeconv()["decimal_point"] == ","
folder = pathlib.Path(sys.argv[1])
config = tensorkiln.Config.from_json(folder / "settings.json")
paths = {"calibration": str(folder / "x.npy"), "calibration_cache": folder / "cache", "dump_ir": folder / "passes"}
tensorkiln.build(folder / "model.onnx", config, **paths).save(folder / "engine")
engine = tensorkiln.load(str(folder / "engine"))
engine.export_onnx(folder / "exported")
(folder / "summary").write_text(engine.summary())
assert tensorkiln.publish(engine, folder / "models", "m").archive.is_file()
"""


def test_any_locale_and_any_path(kiln, locale, tmp_path):
    def files_after(name, environment):
        folder = tmp_path / name
        folder.mkdir()
        onnx.save(MODEL, folder / "model.onnx")
        np.save(folder / "x.npy", normal(16, 8))
        (folder / "settings.json").write_text('{"device": "cpu", "precision": "int8", "tolerance": 0.25}')
        subprocess.run([sys.executable, "-c", SCRIPT, folder], env=environment, check=True)
        kiln("run", folder / "engine", "-i", folder / "x.npy", "-o", folder / "y.npz", env=environment)
        return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}

    name = os.fsdecode("données d'été".encode("latin-1" if "8859" in locale["LC_ALL"] else "utf-8"))
    assert files_after(name, locale) == files_after("plain", os.environ | {"LC_ALL": "C"})
