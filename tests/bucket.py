"""An S3 server on loopback that serves synthetic SpaceNet chips and can inject response errors."""

import json
import threading
from contextlib import contextmanager
from types import SimpleNamespace

import boto3
import pytest
from moto.server import DomainDispatcherApplication, create_backend_app
from werkzeug.serving import WSGIRequestHandler, make_server

from roadbench.datasets.spacenet.download import KEY_PREFIX
from tests.chips import write_chip


class SilentRequestHandler(WSGIRequestHandler):
    def log(self, *_):
        pass


@contextmanager
def serve_bucket(directory, train_numbers, test_numbers):
    """Serve the chips numbered `train_numbers` and `test_numbers`, and one that is in no split.

    The yielded bucket logs WSGI environments in `requests`. Its `injected_errors` maps a key suffix to a stack of
    errors, "truncated" or "corrupted", of which each response consumes one.
    """
    moto, bucket = DomainDispatcherApplication(create_backend_app), SimpleNamespace(requests=[], injected_errors={})

    def handle_request(environ, start_response):
        bucket.requests.append(environ)
        body = b"".join(moto(environ, start_response))
        path = environ["PATH_INFO"]
        pending = next((errors for suffix, errors in bucket.injected_errors.items() if path.endswith(suffix)), [])
        responses = {"truncated": body[: len(body) // 2], "corrupted": body[::-1]}
        return [responses[pending.pop()] if pending else body]

    server = make_server("127.0.0.1", 0, handle_request, threaded=True, request_handler=SilentRequestHandler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    endpoint, name = f"http://127.0.0.1:{server.port}", f"spacenet-{server.port}"
    credentials = {"aws_access_key_id": "none", "aws_secret_access_key": "none", "region_name": "us-east-1"}
    s3 = boto3.client("s3", endpoint_url=endpoint, **credentials)
    s3.create_bucket(Bucket=name, ACL="public-read")
    for number in (*train_numbers, *test_numbers, 999):
        write_chip(directory / "served", "new", number)
    for path in (directory / "served").rglob("*.*"):
        key = f"{KEY_PREFIX}/{path.relative_to(directory / 'served').as_posix()}"
        s3.put_object(Bucket=name, Key=key, Body=path.read_bytes(), ACL="public-read")
    bucket.address, bucket.split_file = f"{endpoint}/{name}", directory / "split.json"
    bucket.delete = lambda key: s3.delete_object(Bucket=name, Key=f"{KEY_PREFIX}/AOI_2_Vegas/{key}")
    numbers = {"train": train_numbers, "test": test_numbers}
    chip_ids = {split: [f"AOI_2_Vegas_{number}" for number in numbers[split]] for split in numbers}
    bucket.split_file.write_text(json.dumps(chip_ids))
    bucket.requests.clear()
    try:
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("MOTO_S3_DEFAULT_MAX_KEYS", "2")
            yield bucket
    finally:
        server.shutdown()
