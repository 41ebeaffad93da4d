"""Unpacking a zip into the cache, once."""

import hashlib
import os
import shutil
import tempfile
import zipfile
import zlib
from contextlib import suppress
from pathlib import Path, PureWindowsPath

from ...common.cache import keep_within_limit, use_entry
from ...errors import UsageError, require

MAX_UNPACKED_BYTES = 500 * 2**30
MAX_COMPRESSION = 200
ALWAYS_ALLOWED_BYTES = 2**30
UTF8_FLAG = 0x800


def require_sane_size(archive: zipfile.ZipFile, path: Path) -> int:
    """Refuse an archive that would unpack beyond the limit, and return its unpacked size."""
    size = sum(member.file_size for member in archive.infolist())
    limit = min(MAX_UNPACKED_BYTES, max(ALWAYS_ALLOWED_BYTES, MAX_COMPRESSION * path.stat().st_size))
    require(
        size <= limit,
        f"{path} would unpack to {size:,} bytes, above the limit of {limit:,} for a file of its size. "
        "If you trust it, unpack it yourself.",
    )
    return size


def unpack(path: Path) -> Path:
    status = path.stat()
    key = hashlib.sha256(repr((str(path.resolve()), status.st_size, status.st_mtime_ns)).encode()).hexdigest()[:24]
    target = use_entry("unpacked", key)
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        with zipfile.ZipFile(path) as archive, tempfile.TemporaryDirectory(prefix=".", dir=target.parent) as scratch:
            files = _files_in(archive, path)
            if target.is_dir():
                if _is_whole(target, files):
                    return target
                target.rename(Path(scratch, "damaged"))
            require(
                require_sane_size(archive, path) < shutil.disk_usage(scratch).free,
                f"There is no room to unpack {path} in {target.parent}. Set HF_DGSAM_CACHE to a larger disk.",
            )
            folder = Path(scratch, "content")
            folder.mkdir()
            for member, parts in files.items():
                destination = folder.joinpath(*parts)
                destination.parent.mkdir(parents=True, exist_ok=True)
                with archive.open(member) as source, destination.open("xb") as file:
                    shutil.copyfileobj(source, file)
            if not target.is_dir():  # another rank may have been quicker
                folder.rename(target)
    except (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError, RuntimeError, OSError) as error:
        if not target.is_dir():
            raise UsageError(f"Cannot unpack {path}: {error}. Unpack it yourself, and give the folder.") from error
    keep_within_limit()
    return target


def _is_whole(folder: Path, files: dict[zipfile.ZipInfo, tuple[str, ...]]) -> bool:
    """A cleaner of old files may have taken some, and a folder's reader would not miss them."""
    try:
        return all(os.path.getsize(os.path.join(folder, *parts)) == member.file_size for member, parts in files.items())
    except OSError:
        return False


def _files_in(archive: zipfile.ZipFile, path: Path) -> dict[zipfile.ZipInfo, tuple[str, ...]]:
    """Each one's path, which cannot lead out of the folder."""
    files = {}
    for member in archive.infolist():
        name = member.filename
        if not member.flag_bits & UTF8_FLAG:
            with suppress(UnicodeError):
                name = name.encode("cp437").decode("utf-8")  # macOS writes UTF-8 without saying so
        inner = PureWindowsPath(name)
        require(
            not inner.anchor and ".." not in inner.parts,
            f"{path} holds {name!r}, which points outside the archive's folder. Pack it again with relative paths.",
        )
        if not name.endswith(("/", "\\")):
            files[member] = inner.parts
    return files
