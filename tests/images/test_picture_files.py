import struct
import zlib

import numpy as np
import pytest
import tifffile
from PIL import Image, ImageOps, ImageSequence

from ddl_mpi.errors import InputError
from ddl_mpi.readers.patches import extract_patches
from ddl_mpi.readers.pictures import read_picture, write_picture
from ddl_mpi.readers.pixels import Picture


def noise(shape, dtype):
    values = np.random.default_rng(0).random(shape)
    return (values * (np.iinfo(dtype).max if np.issubdtype(dtype, np.integer) else 7)).astype(dtype)


def png(width, height, depth, colour_type, rows):
    """Written by hand from the PNG specification."""

    def chunk(kind, body):
        return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))

    header = chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, depth, colour_type, 0, 0, 0))
    pixels = chunk(b"IDAT", zlib.compress(b"".join(b"\0" + row for row in rows)))
    return b"\x89PNG\r\n\x1a\n" + header + pixels + chunk(b"IEND", b"")


@pytest.mark.parametrize("has_alpha", [False, True])
@pytest.mark.parametrize(
    ("suffix", "dtype", "channels"),
    [(".png", dtype, channels) for dtype in (np.uint8, np.uint16) for channels in (1, 3)]
    + [(".tif", dtype, channels) for dtype in (np.uint8, np.int16, np.float64) for channels in (1, 3, 6)],
)
def test_what_is_written_comes_back(tmp_path, suffix, dtype, channels, has_alpha):
    picture = Picture(noise((9, 11, channels), dtype), noise((9, 11), dtype) if has_alpha else None)
    write_picture(tmp_path / f"a{suffix}", picture)
    back = read_picture(tmp_path / f"a{suffix}")
    np.testing.assert_array_equal(back.values, picture.values, strict=True)
    np.testing.assert_array_equal(back.alpha, picture.alpha)


def test_sixteen_bit_colour_keeps_its_low_bits(tmp_path):
    values = noise((4, 5, 3), np.uint16)
    (tmp_path / "a.png").write_bytes(png(5, 4, 16, 2, [row.astype(">u2").tobytes() for row in values]))
    np.testing.assert_allclose(read_picture(tmp_path / "a.png").pixels, values / 65535, rtol=1e-6)


@pytest.mark.parametrize("suffix", [".png", ".jpg", ".tif"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_rotation_is_applied_as_pillow_does(tmp_path, suffix, orientation):
    exif, path = Image.Exif(), tmp_path / f"a{suffix}"
    exif[274] = orientation
    Image.fromarray(noise((9, 14, 3), np.uint8)).save(path, exif=exif)
    with Image.open(path) as image:
        np.testing.assert_array_equal(read_picture(path).values, ImageOps.exif_transpose(image))


@pytest.mark.parametrize(("mode", "suffix"), [("P", ".png"), ("P", ".tif"), ("CMYK", ".tif"), ("1", ".tif")])
def test_other_modes_read_as_they_look(tmp_path, colour, mode, suffix):
    image = Image.fromarray(colour).convert(mode)
    image.save(tmp_path / f"a{suffix}")
    expected = np.atleast_3d(image.convert("L" if mode == "1" else "RGB"))
    np.testing.assert_array_equal(read_picture(tmp_path / f"a{suffix}").values, expected)


@pytest.mark.parametrize("options", [{"planarconfig": "separate", "compression": "lzw"}, {"byteorder": ">"}])
def test_bands_may_be_planes_or_pages(tmp_path, options):
    bands = noise((5, 9, 11), np.uint16)
    tifffile.imwrite(tmp_path / "a.tif", bands, photometric="minisblack", **options)
    np.testing.assert_array_equal(read_picture(tmp_path / "a.tif").values, bands.transpose(1, 2, 0))


@pytest.mark.parametrize(
    ("suffix", "dtype"), [(".png", np.uint8), (".png", np.uint16), (".jpg", np.uint8), (".tif", np.uint8)]
)
@pytest.mark.parametrize("share", [0, 0.5, 0.9])
def test_a_truncated_file_is_refused(tmp_path, suffix, dtype, share):
    path = tmp_path / f"a{suffix}"
    write_picture(path, Picture(noise((64, 64, 3), dtype)))
    path.write_bytes(path.read_bytes()[: int(share * path.stat().st_size)])
    with pytest.raises(InputError, match="truncated"):
        read_picture(path)


@pytest.mark.parametrize("side", [9000, 100_000])
def test_a_huge_picture_is_refused_by_its_header(tmp_path, side):
    (tmp_path / "a.png").write_bytes(png(side, side, 8, 2, []))
    with pytest.raises(InputError, match="too large"):
        read_picture(tmp_path / "a.png")


@pytest.mark.parametrize(
    ("name", "dtype"), [("a.jpg", np.uint16), ("a.png", np.float32), ("a.bmp", np.uint8)]
)
def test_a_format_that_would_lose_depth_is_refused(tmp_path, name, dtype):
    with pytest.raises(InputError, match=r"\.tif"):
        write_picture(tmp_path / name, Picture(noise((9, 9, 1), dtype)))
    assert not list(tmp_path.iterdir())


def test_patches_reach_the_edges_and_lose_each_channels_mean():
    pixels = noise((9, 11, 3), np.float32)
    windows = [pixels[row : row + 4, column : column + 4] for row in (0, 3, 5) for column in (0, 3, 6, 7)]
    expected = [(window - window.mean(axis=(0, 1))).ravel() for window in windows]
    np.testing.assert_allclose(extract_patches(pixels, 4, 3), expected, atol=1e-5)


def test_patches_that_touch_no_data_are_left_out():
    pixels = noise((12, 12, 1), np.float32)
    pixels[5, 5] = np.nan
    windows = [pixels[row : row + 4, column : column + 4].ravel() for row in range(9) for column in range(9)]
    expected = [window for window in windows if not np.isnan(window).any()]
    np.testing.assert_array_equal(extract_patches(pixels, 4, remove_mean=False), expected)
    some = extract_patches(pixels, 4, remove_mean=False, limit=20)
    assert len({tuple(patch) for patch in some} & {tuple(window) for window in expected}) == 20


@pytest.mark.parametrize("suffix", [".bmp", ".ppm", ".tga", ".webp", ".jp2", ".pcx", ".gif"])
def test_whatever_pillow_reads(tmp_path, grey, colour, suffix):
    for values in (grey, colour):
        Image.fromarray(values).save(tmp_path / f"a{suffix}")
        with Image.open(tmp_path / f"a{suffix}") as image:
            expected = np.asarray(image.convert("RGB"))
        assert (read_picture(tmp_path / f"a{suffix}").values == expected).all()


@pytest.mark.parametrize(("magic", "channels"), [(b"P5", 1), (b"P6", 3)])
def test_netpbm_keeps_sixteen_bits(tmp_path, magic, channels):
    values = noise((4, 5, channels), np.uint16)
    (tmp_path / "a.pnm").write_bytes(magic + b" 5 4 65535\n" + values.astype(">u2").tobytes())
    np.testing.assert_array_equal(read_picture(tmp_path / "a.pnm").values, values, strict=True)


def test_postscript_is_never_run(tmp_path, grey):
    Image.fromarray(grey).save(tmp_path / "a.png", "EPS")
    with pytest.raises(InputError, match="EPS format"):
        read_picture(tmp_path / "a.png")


def save_pages(path, pages, how):
    if how == "series":
        with tifffile.TiffWriter(path) as file:
            for number, page in enumerate(pages):
                file.write(page, compression="zlib" if number % 2 else None)
                file.write(page[::2, ::2], subfiletype=1)  # a preview
    elif how == "imagej":
        tifffile.imwrite(path, pages, imagej=True, truncate=True)
    else:
        first, *others = map(Image.fromarray, pages)
        first.save(path, how, save_all=True, append_images=others)


@pytest.mark.parametrize("how", ["series", "imagej", "TIFF", "PNG"])
@pytest.mark.parametrize("shape", [(3, 9, 11), (4, 9, 11, 3)])
def test_pages_stay_pages_in_their_order(tmp_path, how, shape):
    pages = noise(shape, np.uint8)
    save_pages(tmp_path / "a.tif", pages, how)
    write_picture(tmp_path / "b.tif", read_picture(tmp_path / "a.tif"))
    with Image.open(tmp_path / "b.tif") as image:
        np.testing.assert_array_equal([np.asarray(page) for page in ImageSequence.Iterator(image)], pages)
    with pytest.raises(InputError, match="pages; write a"):
        write_picture(tmp_path / "b.png", read_picture(tmp_path / "a.tif"))


def test_unlike_or_lost_pages_are_refused(tmp_path):
    path, pages = tmp_path / "a.tif", noise((3, 9, 11), np.uint8)
    save_pages(path, [pages[0], pages[1, 1:]], "series")
    with pytest.raises(InputError, match="differ in size"):
        read_picture(path)
    save_pages(path, pages, "TIFF")
    with tifffile.TiffFile(path) as file:
        end = file.pages[2].offset
    path.write_bytes(path.read_bytes()[:end])
    with pytest.raises(InputError, match="truncated"):
        read_picture(path)


@pytest.mark.parametrize(("dtype", "white"), [(np.uint8, 255), (np.uint16, 65535), (np.float32, 1)])
def test_zero_is_white_reads_as_it_looks_and_is_written_as_it_was(tmp_path, dtype, white):
    stored = (noise((9, 11), np.uint8) / 256 * white).astype(dtype)
    tifffile.imwrite(tmp_path / "a.tif", stored, photometric="miniswhite")
    picture = read_picture(tmp_path / "a.tif")
    np.testing.assert_array_equal(picture.values[..., 0], white - stored, strict=True)
    write_picture(tmp_path / "b.tif", picture)
    with tifffile.TiffFile(tmp_path / "b.tif") as file:
        assert file.pages[0].photometric == tifffile.PHOTOMETRIC.MINISWHITE
        np.testing.assert_array_equal(file.asarray(), stored)


def test_premultiplied_alpha_keeps_its_colours(tmp_path, colour):
    alpha = noise(colour.shape[:2], np.uint8)
    stored = np.dstack([np.rint(colour * (alpha[..., None] / 255)).astype(np.uint8), alpha])
    tifffile.imwrite(tmp_path / "a.tif", stored, extrasamples=["assocalpha"])
    picture = read_picture(tmp_path / "a.tif")
    assert np.abs(picture.values.astype(int) - colour)[alpha > 64].max() <= 2
    write_picture(tmp_path / "b.tif", picture)
    with tifffile.TiffFile(tmp_path / "b.tif") as file:
        assert file.pages[0].extrasamples == (tifffile.EXTRASAMPLE.ASSOCALPHA,)
        np.testing.assert_array_equal(file.asarray(), stored)


def tiff_that_claims(path, **tags):
    tifffile.imwrite(path, np.zeros((16, 16), np.uint8), tile=(16, 16), compression="zlib", metadata=None)
    with tifffile.TiffFile(path, mode="r+") as file:
        for name, value in tags.items():
            file.pages[0].tags[name].overwrite(value, dtype="I")


def test_tiny_files_that_claim_a_huge_size_get_status_2_in_little_memory(ddl, tmp_path):
    tiff_that_claims(tmp_path / "size.tif", ImageWidth=2**31, ImageLength=2**31)
    tiff_that_claims(tmp_path / "tile.tif", TileWidth=2**20, TileLength=2**20)
    tiff_that_claims(tmp_path / "lost-tiles.tif", ImageWidth=14_000, ImageLength=14_000)
    (tmp_path / "a.png").write_bytes(png(9000, 9000, 16, 2, []))
    (tmp_path / "b.png").write_bytes(png(8000, 8000, 8, 2, []))
    (tmp_path / "a.pgm").write_bytes(b"P5 1000000 1000000 255\n")
    (tmp_path / "a.bmp").write_bytes(struct.pack("<2sI4xIIiiHH24x", b"BM", 54, 54, 40, 50_000, 50_000, 1, 24))
    frames = [Image.new("L", (8, 8), level) for level in range(200)]
    frames[0].save(gif := tmp_path / "a.gif", save_all=True, append_images=frames[1:])
    gif.write_bytes(gif.read_bytes()[:6] + struct.pack("<HH", 7000, 7000) + gif.read_bytes()[10:])
    script = (
        "import resource, sys; from ddl_mpi.cli.main import main\n"
        "resource.setrlimit(resource.RLIMIT_DATA, (2**30, 2**30))\n"
        "resource.setrlimit(resource.RLIMIT_CPU, (30, 30))\n"
        "print(*(main(['denoise', name, '--out', name + '.tif']) for name in sys.argv[1:]))"
    )
    files = sorted(tmp_path.iterdir())
    result = ddl(*files, program=("-c", script), env={"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"})
    assert result.stdout.split() == ["2"] * len(files)
    assert result.stderr.count("is too large") == 6  # the other two are within the limit, but truncated
