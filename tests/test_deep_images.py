"""Images from instruments: windows, bit depths, channels and DICOM, and their exports."""

import json

import imagecodecs
import numpy as np
import onnxruntime
import pytest
import tifffile
from PIL import Image
from scenes import fit, load, put

from bayes_transfer.data.images import Picture
from bayes_transfer.data.named import open_images
from bayes_transfer.data.windows import Decoding

pillow_heif = pytest.importorskip("pillow_heif")
pydicom = pytest.importorskip("pydicom")
pytestmark = pytest.mark.filterwarnings("error::UserWarning")
Y, X = np.mgrid[:32, :32]


def pattern(i, seed=0):
    """From about 0 to 1: stripes across for an even `i`, and stripes down for an odd one."""
    noise = np.random.default_rng([seed, i]).random(X.shape)
    return 0.3 + 0.3 * np.sin(0.8 * (X if i % 2 else Y)) + 0.4 * noise


def dicom(path, pixels, kind="MONOCHROME2", bits=16, **tags):
    file = pydicom.Dataset()
    file.set_pixel_data(pixels, kind, bits)
    file.SOPClassUID = pydicom.uid.SecondaryCaptureImageStorage
    for name, value in tags.items():
        if name.startswith("PixelPadding"):
            file.add_new(name, "SS", value)
        else:
            setattr(file, name, value)
    file.save_as(path, enforce_file_format=True)


def files(root, write, seed=0):
    for i in range(12):
        (root / "ab"[i % 2]).mkdir(parents=True, exist_ok=True)
        write(root / "ab"[i % 2] / f"{i:02d}.tif", pattern(i, seed), i)
    return root


def tiffs(encode, **options):
    return lambda path, values, i: tifffile.imwrite(path, encode(values), **options)


def seen(model, root):
    """The pictures that the model's network is shown, and the patterns that were saved."""
    images = model._as_trained(open_images(root))
    return np.stack([p.open() for p in images.pictures]) / 255


def shows_the_patterns(model, root, seed=0, channel=0):
    wanted = np.stack([pattern(i, seed) for i in (*range(0, 12, 2), *range(1, 12, 2))])
    return abs(seen(model, root)[..., channel] - wanted)[:, 8:].max() < 0.04


def with_gap(values, fill, dtype):
    values = values.astype(dtype)
    values[:8] = fill
    return values


@pytest.mark.parametrize(
    "write",
    [
        tiffs(lambda v: with_gap(500 + 20 * v, 490, "f4"), extratags=[(42113, "s", 0, "490")]),
        tiffs(lambda v: with_gap(20 + 9 * v, -9999, "f4")),
        tiffs(lambda v: with_gap(20 + 9 * v, np.finfo("f4").min, "f4")),
        tiffs(lambda v: with_gap(2000 + 400 * v, 65535, "u2")),
        lambda path, v, i: dicom(path, with_gap(300 * v - 99, -200, "i2"), PixelPaddingValue=-200),
        lambda path, v, i: dicom(
            path,
            with_gap(300 * v - 99, -200 - i, "i2"),
            PixelPaddingValue=-220,
            PixelPaddingRangeLimit=-200,
            RescaleSlope=2,
            RescaleIntercept=-1000,
        ),
    ],
    ids=["declared", "-9999", "the least float", "65535", "padding", "a range of padding"],
)
def test_gaps_stay_out_of_the_window(tmp_path, write):
    assert shows_the_patterns(fit(files(tmp_path, write)), tmp_path)


@pytest.mark.parametrize("count", [2, 3])
def test_a_faint_channel_keeps_its_detail_once_saved(tmp_path, count):
    stack = tiffs(lambda v: np.uint16([60_000 * v.T, 300 + 200 * v, 9000 * v][:count]), imagej=True)
    fit(files(tmp_path / "a", stack), out=tmp_path / "model")
    assert shows_the_patterns(load(tmp_path / "model"), tmp_path / "a", channel=1)


def test_a_photo_keeps_its_colours(tmp_path):
    tinted = tiffs(lambda v: np.uint16(v[..., None] * [60_000, 30_000, 20_000]), photometric="rgb")
    means = seen(fit(files(tmp_path, tinted)), tmp_path).mean((0, 1, 2))
    np.testing.assert_allclose(means / means[0], [1, 1 / 2, 1 / 3], atol=0.01)


@pytest.mark.parametrize("informative", range(6))
def test_none_of_six_channels_is_dropped(tmp_path, informative):
    def stack(values):
        noise = np.random.default_rng(int(1e6 * values[0, 0])).random((6, 32, 32))
        noise[informative] = values
        return np.uint16(4000 * noise)

    with pytest.warns(UserWarning, match="6 channels .* are blended"):
        model = fit(files(tmp_path / "a", tiffs(stack, imagej=True)))
    assert model.evaluate(files(tmp_path / "b", tiffs(stack, imagej=True), 1))["error"] == 0
    with pytest.raises(ValueError, match="5 channels or pages, and the training images have 6"):
        model.predict(files(tmp_path / "c", tiffs(lambda v: stack(v)[:5], imagej=True)))


def counts(top, offset=0):
    return tiffs(lambda v: np.uint16(offset + top * v))


EIGHT = tiffs(lambda v: np.uint8(255 * v))


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (counts(4095), counts(65535)),
        (counts(4095), counts(16383)),
        (counts(65535), counts(4095)),
        (counts(900, 29_000), counts(900, 31_000)),
        (counts(900, 29_000), EIGHT),
        (EIGHT, counts(900, 29_000)),
    ],
)
def test_another_scale_is_refused(tmp_path, before, after):
    model = fit(files(tmp_path / "a", before))
    with pytest.raises(ValueError, match="window|range"):
        model.predict(files(tmp_path / "b", after))


def dicoms(bits, top=None, kind="MONOCHROME2"):
    def write(path, values, i):
        values = 1 - values if kind == "MONOCHROME1" else values
        dicom(path, ((top or 2**bits - 1) * values).astype("u1" if bits == 8 else "u2"), kind, bits)

    return write


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (counts(4095), EIGHT),
        (EIGHT, counts(65535)),
        (counts(65535), tiffs(np.float32)),
        (tiffs(np.float32), counts(65535)),
        (dicoms(12), dicoms(16)),
        (dicoms(16), dicoms(10, kind="MONOCHROME1")),
        (dicoms(12), dicoms(16, 4095)),
        (dicoms(16, 4095, "MONOCHROME1"), dicoms(14)),
    ],
)
def test_a_declared_depth_is_converted(tmp_path, before, after):
    model = fit(files(tmp_path / "a", before))
    assert shows_the_patterns(model, tmp_path / "a")
    assert shows_the_patterns(model, files(tmp_path / "b", after, 1), 1)


def test_depths_may_be_mixed_in_one_set(tmp_path):
    writers = [dicoms(8), dicoms(12), dicoms(16), dicoms(14, kind="MONOCHROME1"), tiffs(np.float32)]
    model = fit(files(tmp_path, lambda path, values, i: writers[i % 5](path, values, i)))
    assert shows_the_patterns(model, tmp_path)
    with pytest.raises(ValueError, match="one window, for one bit depth"):
        model.export(tmp_path / "model.onnx")


def test_a_window_may_be_given(tmp_path):
    model = fit(files(tmp_path / "a", counts(4000)), window=(0, 2000))
    np.testing.assert_allclose(
        seen(model, tmp_path / "a")[0, ..., 0], (2 * pattern(0)).clip(0, 1), atol=0.01
    )
    assert len(model.predict(files(tmp_path / "b", counts(60_000)))) == 12
    with pytest.raises(ValueError, match="window must be"):
        fit(tmp_path / "a", window=(5, 5))


def item(**tags):
    found = pydicom.Dataset()
    found.update(tags)
    return found


def test_modality_values_are_those_of_pydicom(tmp_path):
    stored, path = np.uint16(4000 * pattern(0)), tmp_path / "a.dcm"
    table = item(LUTDescriptor=[4096, 0, 16])
    table.add_new("LUTData", "US", (np.arange(4096) ** 2 // 300).tolist())
    for tags in ({"ModalityLUTSequence": [table]}, {"RescaleSlope": 0.5, "RescaleIntercept": -24}):
        dicom(path, stored, **tags)
        wanted = pydicom.pixels.apply_modality_lut(stored, pydicom.dcmread(path))
        assert (
            np.array_equal(Picture("", path).raw().values[..., 0], wanted)
            and (wanted != stored).any()
        )
    dicom(path, stored, RescaleSlope=None, RescaleIntercept=-24)
    assert np.array_equal(Picture("", path).raw().values[..., 0], stored - 24.0)


def test_an_enhanced_file_is_rescaled_by_its_groups(tmp_path):
    def group(slope):
        return item(
            PixelValueTransformationSequence=[item(RescaleSlope=slope, RescaleIntercept=-9)]
        )

    stored, path = np.uint16([4000 * pattern(i) for i in range(2)]), tmp_path / "a.dcm"
    dicom(
        path,
        stored,
        SharedFunctionalGroupsSequence=[group(2)],
        PerFrameFunctionalGroupsSequence=[item(), group(3)],
    )
    assert np.array_equal(Picture("", path).raw().values, np.dstack(stored) * [2.0, 3.0] - 9)


def test_monochrome1_is_inverted_after_the_rescale_and_the_window(tmp_path):
    dicom(
        path := tmp_path / "a.dcm",
        np.uint16(4000 * pattern(0)),
        "MONOCHROME1",
        RescaleSlope=0.5,
        RescaleIntercept=-1000,
        WindowCenter=0,
        WindowWidth=1000,
        VOILUTFunction="LINEAR_EXACT",
    )
    file, tools = pydicom.dcmread(path), pydicom.pixels
    windowed = tools.apply_voi_lut(tools.apply_modality_lut(file.pixel_array, file), file)
    wanted = 255 * (windowed.max() - windowed) / np.ptp(windowed)
    found = Picture("", path, decoding=Decoding.asked((-500, 500))).open()
    np.testing.assert_allclose(np.asarray(found)[..., 0], wanted, atol=0.51)


def test_the_window_of_an_earlier_release_reads_as_it_did(tmp_path):
    """It was of values that had been inverted already."""
    dicom(
        path := tmp_path / "a.dcm", stored := np.uint16(3000 + 500 * pattern(0)), "MONOCHROME1", 12
    )
    decoding = Decoding.restored({"window": [595, 1095], "channels": None})
    found = np.asarray(Picture("", path, decoding=decoding).open())[..., 0]
    np.testing.assert_allclose(found, (4095 - stored - 595) * 0.51, atol=0.51)


def test_transparency_in_16_bits_is_laid_over_white(tmp_path):
    rgba = np.dstack([np.uint16(65535 * pattern(i)) for i in range(4)])
    (tmp_path / "deep.png").write_bytes(imagecodecs.png_encode(rgba))
    put(tmp_path / "plain.png", np.uint8(np.rint(rgba / 257)))
    deep, plain = (np.asarray(p.open(), int) for p in open_images(tmp_path).pictures)
    assert abs(deep - plain).max() <= 2


def test_a_fourth_band_and_appended_pages_are_channels(tmp_path):
    bands = np.dstack([np.uint16(3000 * pattern(i)) for i in range(4)])
    tifffile.imwrite(tmp_path / "bands.tif", bands, photometric="rgb")
    for band in np.moveaxis(bands, 2, 0):
        tifffile.imwrite(tmp_path / "pages.tif", band, append=True)
    assert [np.array_equal(p.raw().values, bands) for p in open_images(tmp_path).pictures] == [
        True
    ] * 2


@pytest.mark.parametrize("turn", range(2, 9))
def test_the_exif_turn_is_applied_at_every_depth(tmp_path, turn):
    grey, (exif := Image.Exif())[274] = np.uint8(255 * pattern(0))[:20], turn
    put(tmp_path / "a.png", grey, exif=exif)
    put(tmp_path / "b.png", grey * np.uint16(257), exif=exif)
    for values in (grey, grey * np.uint16(257)):
        tifffile.imwrite(tmp_path / f"{values.dtype}.tif", values, extratags=[(274, "H", 1, turn)])
    first, *others = (np.asarray(p.open()) for p in open_images(tmp_path).pictures)
    assert all(np.array_equal(first, each) for each in others) and not np.array_equal(
        first[..., 0], grey
    )


def test_flat_images_within_the_window_and_dim_ones_in_monochrome1(tmp_path):
    assert (
        len(
            fit(files(tmp_path / "a", counts(4000))).predict(
                files(tmp_path / "b", counts(99, 2000))
            )
        )
        == 12
    )
    model = fit(files(tmp_path / "c", dicoms(12, 1020)))
    files(
        tmp_path / "d",
        lambda path, v, i: dicom(path, np.uint16(4095 - 1020 * v), "MONOCHROME1", 12),
    )
    assert shows_the_patterns(model, tmp_path / "d")


def rgba(values):
    return Image.fromarray(np.uint8(255 * np.dstack([values.T] * 3 + [values])))


def transparent(path, values, i):
    rgba(values).save(path)


def transparent_heic(path, values, i):
    pillow_heif.from_pillow(rgba(values)).save(path)


@pytest.mark.parametrize(
    ("write", "read", "words"),
    [
        (
            tiffs(
                lambda v: with_gap(np.dstack([29_000 + 900 * v, 40 * v.T]), np.nan, "f4"),
                planarconfig="contig",
            ),
            tifffile.imread,
            "window.*2 channels",
        ),
        (transparent, lambda path: np.asarray(Image.open(path)), "transparency.*RGBA"),
        (transparent_heic, lambda path: np.array(pillow_heif.open_heif(path)), "transparency"),
    ],
)
def test_an_export_reads_images_as_its_model_does(tmp_path, write, read, words):
    model = fit(files(tmp_path / "a", write))
    with pytest.warns(UserWarning, match=words):
        model.export(tmp_path / "model.onnx")
    session, found = (
        onnxruntime.InferenceSession(tmp_path / "model.onnx"),
        model.predict(files(tmp_path / "b", write, 1)),
    )
    probs = session.run(None, {"images": np.stack([read(path) for path in found.paths])})[0]
    np.testing.assert_allclose(probs, found.probs, atol=0.01)
    assert json.loads(session.get_modelmeta().custom_metadata_map["classes"]) == ["a", "b"]
    with pytest.raises(Exception, match="INVALID_ARGUMENT"):
        session.run(None, {"images": np.zeros((1, 32, 32, 3), np.uint8)})
