"""Finding and decoding image files. Decoding applies the EXIF orientation."""

import io
import os
import struct
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from itertools import chain
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from dgseg.errors import DgsegError
from dgseg.files import expand_path
from dgseg.media.errors import DecodeError, MediaError, SizeLimitError
from dgseg.media.pillow_files import PillowFile, open_with_pillow, pillow_to_raster, read_magic_bytes
from dgseg.media.raster import ImageReader, Raster
from dgseg.media.raster import Pixels as Pixels
from dgseg.media.raster import validate_image_size as validate_image_size
from dgseg.media.value_range import SampleStats, ValueRange, resolve_value_range
from dgseg.messages import format_command
from dgseg.threads import get_io_thread_count, map_with_prefetch

IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".png", ".webp", ".avif", ".tif", ".tiff", ".bmp"),
    *(".ppm", ".pgm", ".pbm", ".pnm"),
)
UNSUPPORTED_IMAGE_SUFFIXES = (
    *(".gif", ".heic", ".heif", ".jp2", ".j2k", ".jxl", ".tga", ".psd", ".exr", ".hdr", ".pfm", ".pam"),
    *(".dng", ".cr2", ".cr3", ".nef", ".arw", ".raf", ".orf", ".rw2", ".dcm", ".nii", ".svs", ".czi", ".nd2"),
)
"""Image formats that are recognised in messages, but not decoded."""

_DECODER_ERRORS = (
    *(OSError, EOFError, SyntaxError, ValueError, TypeError, LookupError, ArithmeticError, RuntimeError),
    *(struct.error, zlib.error),
)
"""What Pillow, tifffile and their codecs raise for a corrupt file."""
_TIFF_MAGIC_BYTES = (b"II", b"MM")
_MAX_UNCHECKED_READ_BYTES = 2**20
_SYSTEM_DIRECTORIES = ("__MACOSX", "@eaDir", "$RECYCLE.BIN", "System Volume Information", "lost+found")


def is_hidden(name: str) -> bool:
    return name[:1] == "." or name in _SYSTEM_DIRECTORIES


def walk_files(directory: Path, prefix: str = "", ancestors: frozenset[Path] = frozenset()) -> Iterator[str]:
    """Yield the relative paths of all files below `directory`, except hidden and system files.

    Symbolic links are followed. `ancestors` holds the resolved parent directories, to stop at link cycles.
    """
    real_path = directory.resolve()
    if real_path in ancestors:
        return
    with os.scandir(directory) as entries:
        for entry in entries:
            if is_hidden(name := entry.name):
                continue
            if (directory / name).is_dir() if entry.is_symlink() else entry.is_dir():
                yield from walk_files(directory / name, f"{prefix}{name}/", ancestors | {real_path})
            else:
                yield prefix + name


def find_images(directory: Path, suffixes: tuple[str, ...] = IMAGE_SUFFIXES) -> list[Path]:
    """The sorted paths of the files below `directory` that have one of `suffixes`."""
    return sorted(directory / path for path in walk_files(directory) if path.lower().endswith(suffixes))


@contextmanager
def open_image(path: Path) -> Iterator[ImageReader]:
    """Read the header of an image file. Decoder exceptions within the block become `DecodeError`."""
    with open_for_decoding(path) as file:
        yield _create_reader(file, path)


def decode_raster(content: bytes, name: str, max_pixels: int) -> Raster:
    """`read_raster` for the `content` of an image file, which `name` identifies in errors.

    It opens no file. An image of more than `max_pixels` is rejected before it is decoded.
    """
    with translate_decoder_errors(name):
        return read_page(_create_reader(io.BytesIO(content), name, max_pixels), name)


def _create_reader(file: BinaryIO, path: Path | str, max_pixels: int | None = None) -> ImageReader:
    """`path` is a `str` if it is only the name of a file in memory."""
    reader: ImageReader
    if read_magic_bytes(file).startswith(_TIFF_MAGIC_BYTES):
        from dgseg.media.tiff_files import TiffFile

        reader = TiffFile(file, path, max_pixels)
    else:
        reader = PillowFile(file)
    validate_image_size(reader.size, path, max_pixels)
    return reader


@contextmanager
def open_pillow_image(path: Path) -> Iterator[Image.Image]:
    """`open_image` as a Pillow image, for files written by dgseg. Pillow misreads some other files."""
    with open_for_decoding(path) as file:
        image = open_with_pillow(file)
        validate_image_size(image.size, path)
        yield image


class _BoundedReader(io.BufferedReader):
    """`read(size)` allocates `size` bytes first, and decoders pass it the lengths that a file declares."""

    def read(self, size: int | None = -1, /) -> bytes:
        if size is not None and size > _MAX_UNCHECKED_READ_BYTES:
            size = min(size, os.fstat(self.fileno()).st_size)
        return super().read(size)


@contextmanager
def open_for_decoding(path: Path) -> Iterator[BinaryIO]:
    with translate_decoder_errors(path), _BoundedReader(io.FileIO(os.fspath(path))) as file:
        yield file


@contextmanager
def translate_decoder_errors(path: Path | str) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        raise MediaError(path, "does not exist. Check the path.") from None
    except Image.DecompressionBombError as error:
        raise SizeLimitError(
            path, f"is too large for Pillow ({error}). Raise PIL.Image.MAX_IMAGE_PIXELS."
        ) from None
    except _DECODER_ERRORS as error:
        detail = getattr(error, "strerror", None) or error  # the full text of an OSError holds the path
        raise DecodeError(path, f"cannot be read as an image ({detail}). Convert or replace it.") from None


def read_page(reader: ImageReader, path: Path | str, page: int | None = None) -> Raster:
    """Decode the zero-based `page`. If it is None, the file must hold a single image."""
    if page is None and reader.page_count > 1:
        raise DecodeError(
            path,
            f"is a stack of {reader.page_count} pages or frames, but a single image is expected. "
            "Save each page as a separate file. ",
            format_command("predict"),
            " accepts stacks.",
        )
    if not 0 <= (page or 0) < reader.page_count:
        raise MediaError(path, f"has no page {page}. Choose from 0 to {reader.page_count - 1}.")
    return reader.read(page or 0)


def read_raster(path: Path, page: int | None = None) -> Raster:
    with open_image(path) as reader:
        return read_page(reader, path, page)


def read_image(path: Path, value_range: ValueRange | None = None, page: int | None = None) -> Pixels:
    """Decode an image as H×W×3 8-bit RGB, with its EXIF orientation applied.

    16-bit samples are scaled from `value_range`, by default 0 to 65535. A stack needs a zero-based `page`.
    """
    return read_raster(path, page).to_rgb(value_range, path)


def read_nodata(path: Path) -> NDArray[np.bool_] | None:
    """Return `DecodedImage.nodata`. The pixels are decoded only if the header allows nodata."""
    with open_image(path) as reader:
        return read_page(reader, path).nodata if reader.may_have_nodata() else None


def convert_to_raster(image: NDArray[Any] | Image.Image) -> Raster:
    """Convert a Pillow image, or a grey, grey and alpha, RGB or RGBA array of 8 or 16 bits."""
    raster = (
        pillow_to_raster(image) if isinstance(image, Image.Image) else Raster.from_samples(np.asarray(image))
    )
    samples = raster.samples
    if not (
        raster.max_value
        and samples.size
        and samples.ndim > 1
        and samples.shape[2:] in ((), (1,), (2,), (3,), (4,))
    ):
        raise DgsegError(
            "An image must be an H×W or H×W×3 (RGB) array of uint8 or uint16, with or without alpha, "
            f"not {samples.dtype} of shape {samples.shape}."
        )
    return raster


def count_pages(path: Path) -> int:
    """The number of images in a stack or animation, without pyramid levels, thumbnails and previews."""
    with open_image(path) as reader:
        return reader.page_count


def read_image_size(path: Path) -> tuple[int, int]:
    """Read the height and width after EXIF orientation from the header."""
    with open_image(path) as reader:
        width, height = reader.size
        return (width, height) if reader.read_orientation() > 4 else (height, width)


def read_exif_orientation(path: Path) -> int:
    """Read the EXIF orientation: 1 is the identity, and 5 to 8 swap height and width."""
    with open_image(path) as reader:
        return reader.read_orientation()


def read_tiff_tags(path: Path) -> dict[str, Any]:
    """The tags of a TIFF's first page by name, at any image size. Empty for a file that is not a TIFF."""
    with open_for_decoding(path) as file:
        return {tag.name: tag.value for tag in list_tiff_tags(file)}


def list_tiff_tags(file: BinaryIO) -> list[Any]:
    """tifffile's tags of the first page, whose values are read from `file` on demand."""
    if not read_magic_bytes(file).startswith(_TIFF_MAGIC_BYTES):
        return []
    import tifffile

    return list(tifffile.TiffFile(file).pages.first.tags.values())


def compute_page_stats(path: Path) -> list[tuple[Path, SampleStats | None]]:
    """The statistics of each page of a 16-bit file, up to the first unreadable one."""
    page_stats = []
    with suppress(DgsegError), open_image(path) as reader:
        for page in range(reader.page_count if reader.may_be_16_bit() else 0):
            page_stats.append((path, reader.read(page).compute_sample_stats()))
    return page_stats


def resolve_file_value_range(
    paths: Iterable[Path],
    requested_range: ValueRange | None = None,
    trained_range: ValueRange | None = None,
    compute_stats: Callable[[Path], list[tuple[Path, SampleStats | None]]] = compute_page_stats,
) -> ValueRange | None:
    """`resolve_value_range` for files. It decodes only 16-bit files, and skips unreadable ones."""
    with closing(map_with_prefetch(compute_stats, paths, get_io_thread_count())) as file_stats:
        return resolve_value_range(chain.from_iterable(file_stats), requested_range, trained_range)


def encode_image(image: Pixels | Image.Image, format: str, **options: object) -> bytes:
    """Return the bytes of an image file. `format` and `options` go to Pillow's `Image.save`."""
    pillow_image = image if isinstance(image, Image.Image) else Image.fromarray(image)
    pillow_image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def decode_image(content: bytes) -> Pixels:
    return np.asarray(Image.open(io.BytesIO(content), formats=("JPEG", "PNG", "WEBP")))


def find_setting_images(key: str, value: str, hint: str) -> list[Path]:
    """List the images in the directory `value` of the recipe setting `key`. Raise if there are none."""
    directory = expand_path(value)
    if directory.is_dir() and (paths := find_images(directory)):
        return paths
    raise DgsegError(f"The setting '{key}' is {directory}, which is not a directory with images. ", hint)
