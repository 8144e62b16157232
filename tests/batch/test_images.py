import io
import json
import os

import numpy as np
import pytest
from PIL import Image

import dataflow_rt as dfrt
from dataflow_rt.batch.encoders import resizing
from dataflow_rt.batch.forward import Forward
from dataflow_rt.servants import Servant
from tests.batch.jobs import build, run, save_table
from tests.batch.test_batching import quantized_identity

UNSCALED = {"mean": 0, "std": 1 / 255}


def pixels_model(side=4):
    return build(lambda b, x: {"y": b.op("Relu", x)}, x=("float32", ("n", 3, side, side)))


def colours_model(softmax=False):
    def make(b, x):
        means = b.op("ReduceMean", x, [2, 3], keepdims=0)
        return {"y": b.op("Softmax", means) if softmax else means}

    return build(make, x=("float32", ("n", 3, "height", "width")))


@pytest.fixture
def photos(tmp_path):
    (tmp_path / "photos" / "more").mkdir(parents=True)
    return tmp_path / "photos"


def test_every_mode_gives_its_colour_and_damage_is_isolated(photos, out):
    palette = Image.new("P", (9, 5))
    palette.putpalette([10, 20, 30])
    cases = {
        "1 rgb.PNG": (Image.new("RGB", (9, 5), (10, 20, 30)), [10, 20, 30]),
        "2 grey.png": (Image.new("L", (5, 9), 70), [70] * 3),
        "3 deep.png": (Image.fromarray(np.full((6, 6), 0x4000, np.uint16)), [64] * 3),
        "4 clear.png": (Image.new("RGBA", (6, 6), (0, 0, 0, 0)), [255] * 3),
        "10 palette.gif": (palette, [10, 20, 30]),
        "_DSC1.jpg": (Image.new("CMYK", (900, 600), (0, 255, 255, 0)), [255, 0, 0]),
    }
    for name, (image, _) in cases.items():
        image.save(photos / name)
    (photos / "more" / "cut.jpg").write_bytes((photos / "_DSC1.jpg").read_bytes()[:2000])
    (photos / "more" / "gone.jpg").symlink_to("absent")
    (photos / "more" / "text.jpg").write_text("hello")
    (photos / "more" / "up").symlink_to(photos)
    (photos / "._1 rgb.PNG").write_text("a resource fork")
    (photos / "labels.csv").write_text("a,b\n")
    columns = run(colours_model(), photos, out, image_size=4, **UNSCALED)
    assert columns["path"] == [*cases, "more/cut.jpg", "more/gone.jpg", "more/text.jpg"]
    np.testing.assert_allclose(columns["y"][:6], [colour for _, colour in cases.values()], atol=1)
    for error, reason in zip(columns["error"][6:], ["truncated", "cannot read", "not an image"], strict=True):
        assert reason in error
    assert columns["error"][-1].startswith("more/text.jpg: ")


def test_a_cell_that_can_be_no_path_is_one_bad_row(tmp_path, out):
    Image.new("RGB", (4, 4)).save(tmp_path / "a.png")
    (tmp_path / "loop.png").symlink_to("loop.png")
    source = save_table(tmp_path / "a.parquet", photo=["a.png", "QUJD" * 2000, "loop.png"])
    good, *bad = run(pixels_model(), source, out, image="photo", **UNSCALED)["error"]
    assert good is None and all("cannot read it" in error and len(error) < 300 for error in bad)


@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"subsampling": 0, "comment": "plain"}])
def test_plain_jpegs_skip_pillows_parser_and_get_its_pixels(monkeypatch, options):
    from dataflow_rt.batch.encoders.decoding import open_image

    buffer = io.BytesIO()
    Image.fromarray(np.random.default_rng(0).integers(0, 255, (37, 51, 3), np.uint8)).save(
        buffer, "jpeg", **options
    )
    expected = np.asarray(Image.open(buffer))
    for length in (1, 30, 400, len(buffer.getvalue()) - 200):
        with pytest.raises(OSError):
            open_image(buffer.getvalue()[:length], "RGB", 64).load()
    monkeypatch.delattr(Image, "open")
    np.testing.assert_array_equal(open_image(buffer.getvalue(), "RGB", 64), expected)


def test_exif_rotation_of_a_jpeg(photos, out):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.tile(np.uint8([0, 0, 255, 255])[:, None], (4, 1, 3))).save(photos / "a.jpg", exif=exif)
    (result,) = run(pixels_model(), photos, out, fit="stretch", **UNSCALED)["y"]
    np.testing.assert_allclose(np.array(result)[0, :, 0], [0, 0, 255, 255], atol=20)


def test_exif_rotation(photos, out):
    upright = np.random.default_rng(0).integers(0, 255, (4, 4, 3), np.uint8)
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(upright)).save(photos / "a.png", exif=exif)
    (result,) = run(pixels_model(), photos, out, fit="stretch", **UNSCALED)["y"]
    np.testing.assert_allclose(result, upright.transpose(2, 0, 1), atol=1e-3)


def test_the_default_is_imagenets_resize_crop_and_scaling(photos, out):
    image = Image.fromarray(np.random.default_rng(0).integers(0, 255, (64, 96, 3), np.uint8))
    image.save(photos / "a.png")
    model = build(lambda b, x: {"y": b.op("Neg", x)}, x=("float32", ("n", 3, 28, 28)))
    expected = np.asarray(image.resize((48, 32), Image.Resampling.BILINEAR))[2:30, 10:38] / 255
    expected = (expected - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    np.testing.assert_allclose(run(model, photos, out)["y"][0], -expected.transpose(2, 0, 1), atol=1e-5)


@pytest.mark.parametrize("softmax", [False, True])
def test_top_classes_with_labels(tmp_path, photos, out, softmax):
    Image.new("RGB", (8, 8), (0, 255, 51)).save(photos / "a.png")
    (tmp_path / "config.json").write_text(json.dumps({"id2label": {"2": "blue", "0": "red", "1": "green"}}))
    columns = run(
        colours_model(softmax), photos, out, labels=tmp_path / "config.json", top_k=2, mean=0, std=1
    )
    assert (columns["classes"], columns["labels"]) == ([[1, 2]], [["green", "blue"]])
    np.testing.assert_allclose(columns["scores"][0], np.exp([1, 0.2]) / np.exp([0, 1, 0.2]).sum(), rtol=1e-4)


@pytest.mark.parametrize(("dtype", "shift"), [("uint8", 0), ("int8", -128)])
def test_quantised_models_with_channels_last(photos, out, dtype, shift):
    for name in "ab":
        Image.new("RGB", (8, 8), (0, 51, 255)).save(photos / f"{name}.png")
    model = quantized_identity((1, 2, 2, 3), dtype)
    assert run(model, photos, out)["y"][1][0][0] == [shift, 51 + shift, 255 + shift]
    assert run(model, photos, out, mean=0, std=0.1, real_values=True, overwrite=True)["y"][1][0][0] == [
        0,
        2,
        10,
    ]


def test_float_models_with_channels_last_have_no_default_scaling(photos, out):
    Image.new("L", (8, 8)).save(photos / "a.png")
    with pytest.raises(dfrt.Error, match=r"--mean 0\.5"):
        run(build(lambda b, x: {"y": b.op("Neg", x)}, x=("float32", (1, 4, 4, 3))), photos, out)


def test_columns_of_bytes_and_paths(tmp_path, photos, out):
    buffer = io.BytesIO()
    Image.new("L", (8, 8), 9).save(buffer, "png")
    (photos / "a.png").write_bytes(buffer.getvalue())
    cells = [{"bytes": buffer.getvalue()}, {"path": "photos/a.png"}, None, {"path": "memory://a.png"}]
    source = save_table(tmp_path / "a.parquet", image=cells)
    columns = run(colours_model(), source, out, image="image", image_size=(2, 3), **UNSCALED)
    np.testing.assert_allclose(columns["y"][:2], 9, rtol=1e-5)
    assert "is null" in columns["error"][2]
    assert "not on the source's file system" in columns["error"][3]


def test_a_new_photo_is_a_changed_source(photos, out):
    Image.new("L", (8, 8)).save(photos / "b.png")
    run(pixels_model(), photos, out)
    Image.new("L", (8, 8)).save(photos / "a.png")
    with pytest.raises(dfrt.Error, match="it had 1 rows, and has 2"):
        run(pixels_model(), photos, out)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("labels.txt", "\n", "there are 0 labels"),
        ("labels.json", '["a",\n"b", "c",]', "is not JSON: .* line 2"),
        ("labels.json", '{"id2label": {"0": "a", "1": null, "2": "c"}}', "no label for class 1"),
        ("labels.json", '{"1": "a", "2": "b", "3": "c"}', "no label for class 0"),
        ("labels.json", '"a b c"', "must hold a list"),
    ],
)
def test_labels_that_cannot_be_read_name_the_cause(tmp_path, photos, out, name, text, message):
    Image.new("RGB", (8, 8)).save(photos / "a.png")
    (tmp_path / name).write_text(text)
    with pytest.raises(dfrt.Error, match=message):
        run(colours_model(), photos, out, labels=tmp_path / name)


@pytest.mark.parametrize("survives", [True, False])
def test_many_lanes_that_feed_a_device_decode_in_other_processes(photos, out, monkeypatch, survives):
    monkeypatch.setattr(Forward, "on_device", property(lambda _: True, lambda *_: None), raising=False)
    servants, call = set(), Servant.call

    def recording(servant, function, *arguments):
        if function.__name__ != "pixels":
            return call(servant, function, *arguments)
        servants.add(servant._process)
        return call(servant, function, *arguments) if survives else call(servant, os._exit, 1)

    monkeypatch.setattr(Servant, "call", recording)
    for index in range(24):
        Image.new("RGB", (9, 7), (index, 0, 0)).save(photos / f"{index}.png")
    (photos / "5.png").write_bytes(b"damaged")
    model = colours_model()
    model.engine.threads = 5
    columns = run(model, photos, out, batch_size=8, **UNSCALED)
    assert [row for row, error in enumerate(columns["error"]) if error] == [5]
    assert [round(y[0]) for y in columns["y"] if y] == [index for index in range(24) if index != 5]
    assert servants and all(process.poll() is not None for process in servants)


def test_an_image_too_large_to_resize_is_one_bad_row(photos, out, monkeypatch):
    def refusing_wide_ones(image, *others, resize=resizing.resize):
        if image.shape[1] > 9:
            raise MemoryError("no room")
        resize(image, *others)

    monkeypatch.setattr(resizing, "resize", refusing_wide_ones)
    for index, width in enumerate((9, 90, 9)):
        Image.new("RGB", (width, 7)).save(photos / f"{index}.png")
    errors = run(colours_model(), photos, out, **UNSCALED)["error"]
    assert errors == [None, "1.png: cannot resize the image: MemoryError: no room", None]
