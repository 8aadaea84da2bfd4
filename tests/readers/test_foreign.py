import io
import zipfile

import pytest

import tensorkiln


def archive(*names):
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w") as file:
        for name in names:
            file.writestr(name, "contents")
    return data.getvalue()


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (b"\x89HDF\r\n\x1a\n" + bytes(99), r"Keras \.h5.*model\.export"),
        (archive("metadata.json", "config.json", "model.weights.h5"), r"\.keras archive.*model\.export"),
        (archive("net/data.pkl", "net/version"), r"PyTorch.*torch\.onnx\.export"),
        (b"\x80\x02\x8a\x0al\xfc\x9cF\xf9 j\xa8P\x19.", "pickle"),
        (b'\xef\xbb\xbf# saved\r\n\r\nnode {\r\n  name: "x"\r\n}', r"\.pbtxt.*SerializeToString"),
        (b"\x1c\0\0\0TFL3" + bytes(99), "TensorFlow Lite.*SavedModel"),
        (b"ftrt" + bytes(99), "TensorRT plan.*ONNX"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n", "git lfs pull"),
        (b"\n\n<!DOCTYPE html>\n<html><title>404</title></html>", "HTML page.*Download"),
        (b'\x08\0\0\0\0\0\0\0{"a":{}}', "safetensors"),
    ],
    ids=lambda value: value[:12] if isinstance(value, str) else "",
)
def test_says_what_the_file_is_and_what_to_do(contents, message, tmp_path):
    (tmp_path / "model.onnx").write_bytes(contents)
    with pytest.raises(ValueError, match=message):
        tensorkiln.build(tmp_path / "model.onnx")
