import hashlib

from roadbench.datasets.s3 import ObjectInfo, verify_checksum


def test_verify_checksum_handles_multipart_etag():
    content = bytes(9 << 20)
    etag = hashlib.md5(b"".join(hashlib.md5(part).digest() for part in (content[: 8 << 20], content[8 << 20 :])))
    object_info = ObjectInfo("key", len(content), f"{etag.hexdigest()}-2")
    assert verify_checksum(content, object_info)
    assert not verify_checksum(content[:-1] + b"x", object_info)
