"""Unpacking a zip into the cache, once."""

import hashlib
import os
import shutil
import tempfile
import zipfile
import zlib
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
            if target.is_dir():
                if _is_whole(target, archive, path):
                    return target
                target.rename(Path(scratch, "damaged"))
            require(
                require_sane_size(archive, path) < shutil.disk_usage(scratch).free,
                f"There is no room to unpack {path} in {target.parent}. Set HF_DGSAM_CACHE to a larger disk.",
            )
            folder = Path(scratch, "content")
            folder.mkdir()
            members = [(m, folder.joinpath(*_safe_parts(m, path))) for m in archive.infolist()]
            for member, destination in members:
                if not member.filename.endswith(("/", "\\")):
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


def _is_whole(folder: Path, archive: zipfile.ZipFile, path: Path) -> bool:
    """A cleaner of old files may have taken some, and a folder's reader would not miss them."""
    files = [member for member in archive.infolist() if not member.filename.endswith(("/", "\\"))]
    try:
        return all(os.path.getsize(os.path.join(folder, *_safe_parts(each, path))) == each.file_size for each in files)
    except OSError:
        return False


def _safe_parts(member: zipfile.ZipInfo, path: Path) -> tuple[str, ...]:
    name = member.filename
    if not member.flag_bits & UTF8_FLAG:
        try:
            name = name.encode("cp437").decode("utf-8")  # macOS writes UTF-8 without saying so
        except UnicodeError:
            name = member.filename
    inner = PureWindowsPath(name)
    require(
        not inner.anchor and ".." not in inner.parts,
        f"{path} holds {name!r}, which points outside the archive's folder. Pack it again with relative paths.",
    )
    return inner.parts
