"""Files whose bit depth differs from their dtype's, and TIFF alpha in any position."""

import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image

from ddl_mpi import denoise, fuse, inpaint
from ddl_mpi.cli.main import main
from ddl_mpi.readers.pictures import read_picture, write_picture
from ddl_mpi.readers.samples import Reading
from ddl_mpi.readers.samples_from_pictures import picture_samples
from tests.images.test_picture_files import png

QUICK = {"atoms": 64, "iterations": 3}


def make_values(shape, max_value):
    return np.random.default_rng(0).integers(max_value + 1, size=shape, dtype=np.min_scalar_type(max_value))


def quantize(pixels, bit_depth):
    return np.rint(pixels / 255 * (2**bit_depth - 1)).astype(np.min_scalar_type(2**bit_depth - 1))


def write_file(path, values, bit_depth):
    if path.suffix == ".tif":
        tifffile.imwrite(path, values, bitspersample=bit_depth)
    elif path.suffix == ".pnm":
        header = f"P{5 if values.ndim == 2 else 6} {values.shape[1]} {len(values)} {2**bit_depth - 1}\n"
        path.write_bytes(header.encode() + values.astype(values.dtype.newbyteorder(">")).tobytes())
    else:
        options = {"bitspersample": bit_depth, "codecformat": path.suffix[1:], "reversible": True}
        path.write_bytes(imagecodecs.jpeg2k_encode(values, **options))
    return path


@pytest.mark.parametrize("suffix", [".tif", ".jp2", ".j2k", ".pnm"])
@pytest.mark.parametrize("bit_depth", [1, 2, 4, 8, 10, 12, 14, 16])
@pytest.mark.parametrize("shape", [(33, 35), (33, 35, 3)])
def test_values_and_brightness_survive_reading_and_writing(tmp_path, suffix, bit_depth, shape):
    values = make_values(shape, 2**bit_depth - 1)
    expected = np.atleast_3d(values / (2**bit_depth - 1))
    path = write_file(tmp_path / f"input{suffix}", values, bit_depth)
    (samples,) = picture_samples(path, Reading()).blocks()
    np.testing.assert_allclose(samples.reshape(expected.shape), expected, atol=1e-6)
    write_picture(tmp_path / "output.png", read_picture(path))
    decoded = np.atleast_3d(imagecodecs.imread(tmp_path / "output.png"))
    np.testing.assert_allclose(decoded / np.iinfo(decoded.dtype).max, expected, atol=1e-5)
    if bit_depth > 1:  # a bilevel TIFF is read as 8 bits
        write_picture(tmp_path / "output.tif", read_picture(path))
        with tifffile.TiffFile(tmp_path / "output.tif") as file:
            assert file.pages[0].bitspersample == bit_depth
            np.testing.assert_array_equal(file.asarray(), values, strict=True)


def test_four_bit_png_is_read_in_its_own_units(tmp_path):
    (tmp_path / "input.png").write_bytes(png(4, 1, 4, 0, [b"\x0f\x5a"]))
    image = read_picture(tmp_path / "input.png")
    assert (image.values.ravel().tolist(), image.white) == ([0, 15, 5, 10], 15)


@pytest.mark.parametrize("body", [b"P2 2 1 1000\n250 1000\n", b"P5 2 1 1000\n\x00\xfa\x03\xe8"])
def test_netpbm_white_need_not_be_a_power_of_two(tmp_path, body):
    (tmp_path / "input.pgm").write_bytes(body)
    image = read_picture(tmp_path / "input.pgm")
    write_picture(tmp_path / "output.tif", image)
    assert image.values.ravel().tolist() == [250, 1000]
    assert tifffile.imread(tmp_path / "output.tif").tolist() == [[16384, 65535]]


def test_signed_jpeg2000_has_black_at_its_minimum(tmp_path):
    values = make_values((33, 35), 4095)
    path = write_file(tmp_path / "input.jp2", values.astype(np.int16) - 2048, 12)
    np.testing.assert_allclose(read_picture(path).pixels[..., 0], values / 4095, atol=1e-6)


def test_zero_is_white_inverts_at_the_bit_depth(tmp_path):
    values = make_values((9, 11), 4095)
    tifffile.imwrite(tmp_path / "input.tif", values, bitspersample=12, photometric="miniswhite")
    np.testing.assert_array_equal(read_picture(tmp_path / "input.tif").values[..., 0], 4095 - values)


def test_sigma_is_in_the_units_of_the_file(tmp_path, grey):
    noisy = quantize(np.random.default_rng(0).normal(grey, 10).clip(0, 255), 12)
    np.testing.assert_array_equal(
        denoise(write_file(tmp_path / "input.jp2", noisy, 12), 160), denoise(noisy, 160), strict=True
    )


def test_reference_of_another_depth_is_scored_on_a_common_white(tmp_path, capsys):
    image = write_file(tmp_path / "input.tif", np.full((16, 16), 1365, np.uint16), 12)  # a third of white
    reference = write_file(tmp_path / "reference.tif", np.full((16, 16), 682, np.uint16), 10)  # two thirds
    arguments = ["denoise", image, "--reference", reference, "--out", tmp_path / "output.png"]
    assert main(list(map(str, arguments))) == 0
    assert f"PSNR {20 * np.log10(3):.4f}" in capsys.readouterr().out
    assert (np.asarray(Image.open(tmp_path / "output.png")) == 65535 // 3).all()


@pytest.mark.parametrize("bit_depths", [(12, 12), (10, 12), (16, 14), (8, 10), (6, 8)])
def test_fusion_scales_declared_depths_to_the_deepest(tmp_path, grey, focus_stack, bit_depths):
    paths = [
        write_file(tmp_path / f"{index}.tif", quantize(source, bit_depth), bit_depth)
        for index, (source, bit_depth) in enumerate(zip(focus_stack(grey), bit_depths, strict=True))
    ]
    assert np.abs(fuse(paths, **QUICK) / (2 ** max(bit_depths) - 1) - grey / 255).mean() < 0.005


def test_twelve_bit_alpha_marks_only_the_erased_hole(tmp_path, colour):
    values, alpha = quantize(colour[:32, :32], 12), np.full((32, 32), 4095, np.uint16)
    alpha[10:14, 10:14] = 0
    mask = write_file(tmp_path / "mask.tif", np.dstack([values, alpha]), 12)
    np.testing.assert_array_equal(inpaint(values, mask, **QUICK), inpaint(values, alpha == 0, **QUICK))


@pytest.mark.parametrize("planar", ["contig", "separate"])
@pytest.mark.parametrize("page_count", [1, 2])
@pytest.mark.parametrize(("photometric", "colour_count"), [("minisblack", 1), ("rgb", 3)])
@pytest.mark.parametrize("extras", [(2, 0), (0, 2, 0), (1, 0), (0, 1)])
def test_alpha_keeps_its_position_and_kind(tmp_path, planar, page_count, photometric, colour_count, extras):
    stored = make_values((page_count, 9, 11, colour_count + len(extras)), 255)
    alpha_index, is_associated = colour_count + np.flatnonzero(extras)[0], 1 in extras
    alpha = stored[..., alpha_index, None]
    alpha[:, 0] = 0
    expected = np.delete(stored, alpha_index, axis=3)
    if is_associated:
        stored[..., :colour_count] = np.rint(stored[..., :colour_count] * (alpha / 255))
    planes = stored if planar == "contig" else np.moveaxis(stored, 3, 1)
    options = {"photometric": photometric, "planarconfig": planar, "extrasamples": extras}
    tifffile.imwrite(tmp_path / "input.tif", planes, **options)

    image = read_picture(tmp_path / "input.tif")
    np.testing.assert_array_equal(np.atleast_3d(image.alpha), np.dstack(alpha))
    errors = np.abs(np.array(np.split(image.values, page_count, axis=2), int) - expected)
    assert errors[alpha[..., 0] > 127].max() <= is_associated and not errors[..., colour_count:].any()
    write_picture(tmp_path / "output.tif", image)
    with tifffile.TiffFile(tmp_path / "output.tif") as file:
        assert (file.pages[0].extrasamples, file.pages[0].photometric.name.lower()) == (extras, photometric)
        np.testing.assert_array_equal(file.asarray().reshape(stored.shape), stored)


@pytest.mark.parametrize("command", ["denoise", "inpaint", "fuse"])
def test_commands_keep_the_alpha_of_each_page(tmp_path, monkeypatch, command):
    monkeypatch.chdir(tmp_path)
    stored, mask = make_values((2, 16, 16, 5), 4095), np.eye(16, dtype=np.uint8)
    tifffile.imwrite("input.tif", stored, photometric="rgb", extrasamples=(2, 0), bitspersample=12)
    tifffile.imwrite("mask.tif", mask)
    options = ["--mask", "mask.tif"] if command == "inpaint" else []
    assert main([command, "input.tif", *options, "--out", "output.tif"]) == 0
    with tifffile.TiffFile("output.tif") as file:
        assert (file.pages[0].extrasamples, file.pages[0].bitspersample) == ((2, 0), 12)
        expected = stored[0] if command == "fuse" else stored
        np.testing.assert_array_equal(file.asarray()[..., mask == 0, 3], expected[..., mask == 0, 3])
