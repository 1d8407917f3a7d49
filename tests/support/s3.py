"""A real S3 server (SeaweedFS) on loopback, at the address that conftest.py put in the environment."""

import json
import os
import subprocess

from pyarrow import fs

from tests.support.programs import free_port, require, wait_until


class S3Server:
    bucket = "tests"

    def __init__(self, folder):
        self.folder = folder
        self.url = os.environ["AWS_ENDPOINT_URL"]
        keys = {"accessKey": os.environ["AWS_ACCESS_KEY_ID"], "secretKey": os.environ["AWS_SECRET_ACCESS_KEY"]}
        identity = {"name": "tests", "credentials": [keys], "actions": ["Admin", "Read", "Write", "List"]}
        (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
        ports = [
            f"-{part}.port{kind}={free_port()}" for part in ("master", "volume", "filer") for kind in ("", ".grpc")
        ]
        self._command = [
            require("weed"),
            "server",
            f"-dir={folder}",
            "-ip=127.0.0.1",
            "-master.telemetry=false",
            "-master.electionTimeout=500ms",
            "-master.volumeSizeLimitMB=256",
            "-volume.max=64",
            "-s3",
            f"-s3.config={folder / 's3.json'}",
            f"-s3.port={self.url.rpartition(':')[2]}",
            f"-s3.port.grpc={free_port()}",
            "-s3.port.iceberg=0",
            *ports,
        ]

    def start(self):
        with (self.folder / "log").open("ab") as log:
            self._process = subprocess.Popen(self._command, cwd=self.folder, stdout=log, stderr=log)
        wait_until(self._takes_writes, what=f"the S3 server; see {self.folder / 'log'}")

    def stop(self):
        self._process.kill()
        self._process.wait()

    def _takes_writes(self):
        store = fs.S3FileSystem(
            endpoint_override=self.url,
            region="us-east-1",
            allow_bucket_creation=True,
            retry_strategy=fs.AwsStandardS3RetryStrategy(max_attempts=1),
        )
        try:
            store.create_dir(self.bucket)
            with store.open_output_stream(f"{self.bucket}/ready") as file:
                file.write(b"yes" * 1000)
        except OSError:
            return False
        return True

    def __enter__(self):
        try:
            self.start()
        except BaseException:
            self.stop()
            raise
        return self

    def __exit__(self, *error):
        self.stop()
