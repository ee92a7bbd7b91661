"""Where archive files are kept: a folder, or a prefix on S3. Every function here blocks."""

import hashlib
import os
import re
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any, Final

from resledger.schemas.errors import BadInput, LedgerError
from resledger.streams.log.address import Embedded, LogAddress
from resledger.streams.log.archive.catalog import ArchiveFile
from resledger.streams.util.disk import sync

_S3: Final = "s3://"
_S3_PLACE: Final = re.compile(r"(?i:s3)://([a-z0-9][\w.-]+(?:/(?!\.\.?(?:/|$))[^/]+)*)/*")
_S3_SECONDS: Final = 30
_DRAFT: Final = ".resledger-draft"


class ArchiveError(LedgerError):
    """A file of the archive is missing, damaged or out of reach."""


def parse_place(text: str) -> str:
    """The form that the log keeps, which means the same in any directory and holds no secret."""
    if re.match(r"\w+:", text):
        if re.search("[@?]", text):
            raise BadInput(
                "an archive's address cannot hold credentials or options: set AWS_ACCESS_KEY_ID, "
                "AWS_SECRET_ACCESS_KEY, AWS_REGION and AWS_ENDPOINT_URL"
            )
        match = _S3_PLACE.fullmatch(text)
        place = match and _S3 + match[1]
    elif text.strip() in ("", "-") or text.lower().endswith((".db", ".jsonl", ".avro")):
        place = None
    else:
        path = Path(os.path.expanduser(text)).resolve()  # noqa: PTH111 (Path's raises for ~nobody.)
        if not path.parent.is_dir():
            raise BadInput(f"{path.parent} does not exist")
        if path.exists() and not path.is_dir():
            raise BadInput(f"{path} is a file, not a folder")
        place = str(path)
    if not place or not place.isprintable():
        raise BadInput(f"{text!r} is not a folder or s3://BUCKET/PREFIX")
    return place


def fetch(file: ArchiveFile) -> bytes:
    """Its contents, which are exactly those that were archived."""
    with _explained(f"cannot read {file}"):
        system, root = _open(file.place)
        try:
            with system.open_input_file(f"{root}/{file.name}") as stream:
                data: bytes = stream.read() if stream.size() == file.size else b""
        except FileNotFoundError:
            raise _lost(file, "missing") from None
    if hashlib.sha256(data).hexdigest() != file.sha256:
        raise _lost(file, "damaged")
    return data


def is_whole(file: ArchiveFile) -> bool:
    with suppress(ArchiveError):
        return bool(fetch(file))
    return False


def check_sizes(files: list[ArchiveFile]) -> None:
    """Find a file that is missing or cut short, with one listing of each folder."""
    from pyarrow.fs import FileSelector

    sizes = {}
    for place, folder in {(file.place, file.folder) for file in files}:
        with _explained(f"cannot list {place}/{folder}"):
            system, root = _open(place)
            for one in system.get_file_info(FileSelector(f"{root}/{folder}", allow_not_found=True)):
                sizes[f"{place}/{folder}/{one.base_name}"] = one.size
    for file in files:
        if sizes.get(str(file)) != file.size:
            fetch(file)  # Which says what is wrong.


def store(file: ArchiveFile, data: bytes, log: LogAddress) -> None:
    """Write a file durably, so that it appears whole or not at all, and read it back."""
    with _explained(f"cannot write {file}"):
        if file.place.startswith(_S3):
            system, root = _open(file.place)
            with system.open_output_stream(f"{root}/{file.name}", compression=None) as stream:
                stream.write(data)
        else:
            _store_on_disk(
                Path(str(file)), data, log.path.stat() if isinstance(log, Embedded) else None
            )
    if not is_whole(file):
        raise ArchiveError(f"{file} cannot be read back as it was written, so the log is unchanged")


def remove_drafts(place: str, folder: str) -> None:
    """Those of killed runs. A run that is still writing one starts it again."""
    if not place.startswith(_S3):
        for draft in Path(place, folder).glob(f"*{_DRAFT}"):
            draft.unlink(missing_ok=True)


def _store_on_disk(path: Path, data: bytes, like: os.stat_result | None) -> None:
    folder, place, parent = path.parents[:3]
    place.mkdir(exist_ok=True)
    folder.mkdir(exist_ok=True)
    draft = folder / f"{uuid.uuid4().hex}{_DRAFT}"
    try:
        while True:
            draft.touch(0o600 if like else 0o666)
            draft.write_bytes(data)
            with suppress(FileNotFoundError):
                if like:
                    _give_access(draft, like)
                sync(draft)
                draft.replace(path)
                break
    finally:
        draft.unlink(missing_ok=True)
    sync(folder)
    sync(place)
    with suppress(PermissionError):  # One that we may not list is not ours, and has long existed.
        sync(parent)


def _give_access(path: Path, like: os.stat_result) -> None:
    """To those who may read the embedded log and no others, even if root's cron archives it."""
    with suppress(PermissionError):
        os.chown(path, like.st_uid if os.geteuid() == 0 else -1, like.st_gid)
    with suppress(PermissionError):  # Some mounts fix the mode of all their files.
        path.chmod(like.st_mode & 0o666)


@cache
def _open(place: str) -> tuple[Any, str]:
    from pyarrow import fs

    if not place.startswith(_S3):
        return fs.LocalFileSystem(), place
    root, env = place.removeprefix(_S3), os.environ
    # The server is never taken from the log, whose writers could then collect readers' requests.
    endpoint = env.get("AWS_ENDPOINT_URL_S3") or env.get("AWS_ENDPOINT_URL")
    region = env.get("AWS_REGION") or env.get("AWS_DEFAULT_REGION")
    system = fs.S3FileSystem(
        endpoint_override=endpoint,
        region=region or ("us-east-1" if endpoint else fs.resolve_s3_region(root.split("/")[0])),
        connect_timeout=_S3_SECONDS,
        request_timeout=_S3_SECONDS,
        allow_delayed_open=True,  # A small file is one request, and a kill leaves no parts.
    )
    return system, root


@contextmanager
def _explained(failure: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:
        number = getattr(error, "errno", None)
        raise ArchiveError(f"{failure}: {os.strerror(number) if number else error}") from None


def _lost(file: ArchiveFile, state: str) -> ArchiveError:
    return ArchiveError(
        f"the archive file {file} is {state}. No right answer can be derived without it: put a "
        "good copy there, or name a place that has one with `resledger archive --to PLACE --check`"
    )
