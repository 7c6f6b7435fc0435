"""Anonymous, checksum-verified reads from a public S3 bucket."""

import hashlib
import math
import time
from dataclasses import dataclass
from datetime import timedelta
from functools import lru_cache
from typing import Any
from urllib.parse import urlsplit

from roadbench.errors import DatasetError

_REGION = "us-east-1"
_PAGE_SIZE = 1000
_CONNECT_TIMEOUT = "10s"
_REQUEST_TIMEOUT = "600s"
_MAX_REQUEST_RETRIES = 4  # Within obstore, for requests that fail.
_RETRY_TIMEOUT_S = 60
_MAX_DOWNLOAD_ATTEMPTS = 4  # Around obstore, for truncated or corrupt responses.
_BACKOFF_S = 0.1  # Multiplied by the square of the attempt index.
_PART_SIZES_BYTES = tuple(mib << 20 for mib in (8, 16, 5, 15, 64, 100))  # The defaults of common upload tools.
_MD5_HEX_LENGTH = 32


@dataclass(frozen=True)
class ObjectInfo:
    """An entry of a bucket listing."""

    key: str
    size_bytes: int
    etag: str


def list_objects(bucket_url: str, prefix: str) -> list[ObjectInfo]:
    """List the objects under a key prefix.

    Parameters
    ----------
    bucket_url
        ``s3://NAME``, or ``https://HOST/NAME`` for a mirror.
    prefix
        A directory-like key prefix.

    Returns
    -------
    list of ObjectInfo
        The objects of all pages of the listing.
    """
    from obstore.exceptions import BaseError

    try:
        items = (item for page in _open_store(bucket_url).list(prefix, chunk_size=_PAGE_SIZE) for item in page)
        return [ObjectInfo(item["path"], item["size"], (item["e_tag"] or "").strip('"')) for item in items]
    except (BaseError, OSError) as error:
        raise _create_transfer_error("list", bucket_url, error) from error


def download_object(bucket_url: str, object_info: ObjectInfo) -> bytes:
    """Download an object, retrying after a connection error or a checksum mismatch.

    Parameters
    ----------
    bucket_url
        ``s3://NAME``, or ``https://HOST/NAME`` for a mirror.
    object_info
        The object's key, and the size and ETag to verify.

    Returns
    -------
    bytes
        The verified content.
    """
    from obstore.exceptions import BaseError

    for attempt in range(_MAX_DOWNLOAD_ATTEMPTS):
        time.sleep(_BACKOFF_S * attempt**2)
        try:
            content = bytes(_open_store(bucket_url).get(object_info.key).bytes())
        except (BaseError, OSError) as error:
            last_error: Exception = error
        else:
            if verify_checksum(content, object_info):
                return content
            last_error = ValueError("the content does not match its listed size and checksum")
    raise _create_transfer_error(f"download {object_info.key} from", bucket_url, last_error) from last_error


def verify_checksum(content: bytes, object_info: ObjectInfo) -> bool:
    """Return whether `content` matches the size and ETag of `object_info`.

    An ETag is the MD5 of the content or, for an upload in n parts, the MD5 of the parts' MD5s followed by ``-n``.
    If no common part size gives n parts, only the size is checked.
    """
    digest, _, part_count = object_info.etag.partition("-")
    candidates = [_compute_md5(content)] if len(digest) == _MD5_HEX_LENGTH and not part_count else []
    for part_size in _PART_SIZES_BYTES:
        if part_count == str(math.ceil(len(content) / part_size)):
            parts = (content[start : start + part_size] for start in range(0, len(content), part_size))
            candidates.append(_compute_md5(b"".join(map(_compute_md5, parts))))
    return len(content) == object_info.size_bytes and (not candidates or digest in map(bytes.hex, candidates))


def _compute_md5(data: bytes) -> bytes:
    return hashlib.md5(data, usedforsecurity=False).digest()


@lru_cache(maxsize=4)
def _open_store(bucket_url: str) -> Any:
    from obstore.store import S3Store

    url = urlsplit(bucket_url)
    name = url.netloc if url.scheme == "s3" else url.path.strip("/")
    if url.scheme not in ("s3", "http", "https") or not name or "/" in name:
        raise DatasetError(f"The bucket URL must be s3://NAME or https://HOST/NAME; got {bucket_url!r}.")
    # An explicit endpoint and region prevent the user's AWS configuration from redirecting a public download.
    endpoint = f"https://s3.{_REGION}.amazonaws.com" if url.scheme == "s3" else f"{url.scheme}://{url.netloc}"
    return S3Store(
        name,
        config={
            "aws_endpoint_url_s3": endpoint,  # This key overrides "endpoint", even when set in the environment.
            "region": _REGION,
            "skip_signature": True,
            "virtual_hosted_style_request": False,
        },
        client_options={
            "allow_http": url.scheme == "http",
            "connect_timeout": _CONNECT_TIMEOUT,
            "timeout": _REQUEST_TIMEOUT,
        },
        retry_config={"max_retries": _MAX_REQUEST_RETRIES, "retry_timeout": timedelta(seconds=_RETRY_TIMEOUT_S)},
    )


def _create_transfer_error(action: str, bucket_url: str, error: Exception) -> DatasetError:
    cause = str(error).strip().splitlines()[0]
    return DatasetError(f"Cannot {action} {bucket_url} ({cause}). Run the same command again to resume.")
