"""Unpacking one file of a Sweet Home 3D library, within a limit."""

import zipfile
import zlib

from onav.support import limits

_METHODS = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)
"""Sweet Home 3D knows no others, and Python would unpack those without bound."""


def read_member(archive: zipfile.ZipFile, name: str, limit: limits.Limit, what: object) -> bytes:
    """`limit` is in MiB. No more is unpacked than the archive says there is."""
    member = archive.getinfo(name)
    limit.check(member.file_size / limits.MEBIBYTE, what)
    if member.compress_type not in _METHODS:
        raise zipfile.BadZipFile(f"{name} is not packed with Deflate")
    try:
        with archive.open(member) as stream:
            return stream.read(member.file_size + 1)
    except (zlib.error, EOFError, RuntimeError) as error:
        raise zipfile.BadZipFile(error) from None
