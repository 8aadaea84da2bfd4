"""Arrays and images, as an engine that returns its input sees them."""

import numpy as np
import pytest
from PIL import Image, ImageOps

import tensorkiln

RANDOM = np.random.default_rng(0)
PHOTO = Image.fromarray(RANDOM.integers(0, 256, (6, 9, 3), np.uint8)).resize((75, 50), Image.Resampling.BICUBIC)


@pytest.fixture
def echo(kiln, text_model, tmp_path):
    def run(declaration, path, *options):
        model = text_model(f"({declaration} x) => ({declaration} y) {{ y = Identity(x) }}")
        kiln("run", model, "-i", path, "-o", tmp_path / "echo.npy", *options)
        return np.load(tmp_path / "echo.npy")

    return run


@pytest.mark.parametrize("dtype", ["<f4", ">f4", "f2", "f8", "i1", ">i8", "u2", "?"])
@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("save", [np.save, np.savez_compressed])
def test_arrays_of_any_type_and_order(echo, tmp_path, dtype, order, save):
    array = np.arange(24).reshape(2, 3, 4).astype(dtype, order=order)
    with (tmp_path / "x").open("wb") as file:
        save(file, array)
    np.testing.assert_array_equal(echo("float[A, B, C]", tmp_path / "x"), array)


@pytest.mark.parametrize("suffix", ["npy", "npz", "png", "jpg"])
def test_truncated_files_are_refused(kiln, lenet_engine, tmp_path, suffix):
    path = tmp_path / f"x.{suffix}"
    {"npy": np.save, "npz": np.savez}.get(suffix, lambda *_: PHOTO.save(path))(path, np.ones((1, 1, 28, 28)))
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 2 // 3])
    assert path.name in kiln("run", lenet_engine, "-i", path, "--preprocess", "scale=1", status=1).stderr


@pytest.mark.parametrize(
    ("mode", "suffix"),
    [(mode, "png") for mode in ("RGBA", "LA", "P", "L", "1")] + [(mode, "jpg") for mode in ("L", "RGB", "CMYK")],
)
def test_images_decode_as_in_pillow(echo, tmp_path, mode, suffix):
    path = tmp_path / f"x.{suffix}"
    PHOTO.convert(mode).save(path)
    np.testing.assert_allclose(echo("uint8[1, H, W, 3]", path)[0] * 1.0, Image.open(path).convert("RGB"), atol=1)


def test_an_image_of_16_bits_is_scaled_to_8(echo, tmp_path):
    grey = np.asarray(PHOTO.convert("L"))
    Image.fromarray(grey.astype(np.uint16) * 257).save(tmp_path / "x.png")
    np.testing.assert_array_equal(echo("uint8[1, 1, H, W]", tmp_path / "x.png")[0, 0], grey)


@pytest.mark.parametrize(("orientation", "suffix"), [*((tag, "jpg") for tag in range(1, 9)), (6, "png")])
def test_a_photo_is_turned_upright(echo, tmp_path, orientation, suffix):
    path, exif = tmp_path / f"x.{suffix}", Image.Exif()
    exif[0x0112] = orientation
    PHOTO.save(path, exif=exif)
    expected = ImageOps.exif_transpose(Image.open(path))
    np.testing.assert_allclose(echo("uint8[1, H, W, 3]", path)[0] * 1.0, expected, atol=1)


def test_a_png_may_hold_its_orientation_after_the_pixels(echo, tmp_path):
    path, exif = tmp_path / "x.png", Image.Exif()
    exif[0x0112] = 6
    PHOTO.save(path, exif=exif)
    whole = path.read_bytes()
    tag, pixels, end = (whole.index(chunk) - 4 for chunk in (b"eXIf", b"IDAT", b"IEND"))
    path.write_bytes(whole[:tag] + whole[pixels:end] + whole[tag:pixels] + whole[end:])
    np.testing.assert_array_equal(echo("uint8[1, H, W, 3]", path)[0], np.rot90(PHOTO, -1))


def test_preprocessing_follows_pillow(echo, tmp_path):
    PHOTO.save(tmp_path / "x.png")
    steps = "resize=32,crop=28,scale=1/255,mean=0.1,0.2,0.3,std=0.5,channel_order=bgr"
    pixels = np.asarray(PHOTO.resize((48, 32), Image.Resampling.BILINEAR).crop((10, 2, 38, 30)))[..., ::-1]
    expected = ((pixels / 255 - [0.1, 0.2, 0.3]) / 0.5).transpose(2, 0, 1)
    actual = echo("float[1, 3, H, W]", tmp_path / "x.png", "--preprocess", steps)[0]
    np.testing.assert_allclose(actual, expected, atol=1.01 / 255 / 0.5)


@pytest.mark.parametrize(
    "text", ['{"resize": [4, 6], "scale": "1/4", "mean": 1e-1, "std": null}', " resize = 4x6, scale=0.25 ,mean=.1,"]
)
def test_both_forms_of_preprocess_agree(text):
    steps = {"resize": [4, 6], "scale": 0.25, "mean": [0.1]}
    assert tensorkiln.Config(preprocess=text) == tensorkiln.Config(preprocess=steps)


def test_a_damaged_array_in_an_archive_is_refused(kiln, lenet_engine, tmp_path):
    np.savez(path := tmp_path / "x.npz", images=np.ones((1, 1, 28, 28), np.float32))
    path.write_bytes(path.read_bytes().replace(np.float32(1).tobytes(), np.float32(2).tobytes(), 1))
    assert "checksum" in kiln("run", lenet_engine, "-i", path, status=1).stderr


def test_a_letterbox_is_centred_on_grey(echo, tmp_path):
    PHOTO.save(tmp_path / "x.png")
    boxed = echo("uint8[1, H, W, 3]", tmp_path / "x.png", "--preprocess", "letterbox=60x75")[0]
    np.testing.assert_array_equal(boxed, np.pad(PHOTO, [(5, 5), (0, 0), (0, 0)], constant_values=114))


def test_an_image_for_a_float_input_needs_preprocess(kiln, lenet, lenet_engine, tmp_path):
    model, image = lenet / "lenet5.onnx", lenet / "boot.png"
    (photos := tmp_path / "photos").mkdir()
    (photos / "boot.png").write_bytes(image.read_bytes())
    for command in (
        ["run", lenet_engine, "-i", image],
        ["check", lenet_engine, "--against", model, "-i", image],
        ["build", model, "-o", tmp_path / "x.kiln", "--precision", "int8", "--calibration", photos],
    ):
        assert "scale=1/255" in kiln(*command, status=1).stderr
        assert "scale=1/255" in kiln(*command, "--preprocess", "resize=28,crop=28", status=1).stderr
        kiln(*command, "--preprocess", "scale=1")
    kiln("run", tmp_path / "x.kiln", "-i", image)


@pytest.mark.parametrize(
    "steps",
    [
        "mean=127.5,scale=1/127.5",
        "std=2,mean=1",
        "crop=224,resize=256",
        '{"mean": 0.5, "scale": 2}',
        {"mean": 127.5, "scale": 1 / 127.5},
        {"letterbox": 64, "scale": 2, "crop": 32},
    ],
)
def test_steps_out_of_order_are_refused(steps):
    with pytest.raises(ValueError, match="is applied first"):
        tensorkiln.Config(preprocess=steps)


def test_steps_keep_their_order_in_an_engine(lenet):
    steps = {"resize": [32], "crop": [28], "scale": 0.5, "mean": [1], "std": [2]}
    engine = tensorkiln.load(tensorkiln.build(lenet / "lenet5.onnx", device="cpu", preprocess=steps).serialize())
    assert list(engine.config.replace(threads=1).preprocess.items()) == list(steps.items())


@pytest.mark.parametrize(
    ("dtype", "steps", "divisor"),
    [
        ("float", "scale=1/255", 65535),
        ("float", "scale=1", 257),
        ("float", "scale=257", 1),
        ("float", "scale=1/4095", 4095),
        ("uint16", "scale=1", 1),
    ],
)
def test_a_16_bit_png_keeps_its_levels(echo, tmp_path, dtype, steps, divisor):
    levels, exif = np.arange(0, 3920, 5, dtype=np.uint16).reshape(28, 28), Image.Exif()
    exif[0x0112] = 3  # Upside down.
    Image.fromarray(levels[::-1, ::-1]).save(tmp_path / "x.png", exif=exif)
    actual = echo(f"{dtype}[1, 1, H, W]", tmp_path / "x.png", "--preprocess", steps)[0, 0]
    np.testing.assert_allclose(actual, levels / divisor, rtol=1e-6)
