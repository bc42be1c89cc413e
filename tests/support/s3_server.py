"""A real S3 server, SeaweedFS, on loopback."""

import json
import subprocess
import time

import boto3
from botocore.config import Config

from serve_app.cluster.launch.ports import reserve_port
from tests.support.programs import need

PRIVATE, PUBLIC = "models", "open-models"
_KEY, _SECRET = "forebay-test", "not-a-real-secret"


class S3Server:
    """Keeps its objects across `kill` and `start`."""

    def __init__(self, folder):
        self._folder = folder
        self._ports = {
            f"{part}.port{kind}": reserve_port()
            for part in ("master", "volume", "filer", "s3")
            for kind in ("", ".grpc")
        }
        url = f"http://127.0.0.1:{self._ports['s3.port']}"
        self.variables = {
            "AWS_ACCESS_KEY_ID": _KEY,
            "AWS_SECRET_ACCESS_KEY": _SECRET,
            "AWS_ENDPOINT_URL": url,
            "AWS_EC2_METADATA_DISABLED": "true",
            "STORAGE_EMULATOR_HOST": url,  # Google's XML API is S3's
        }
        self.client = boto3.client(
            "s3",
            endpoint_url=url,
            region_name="us-east-1",
            aws_access_key_id=_KEY,
            aws_secret_access_key=_SECRET,
            config=Config(retries={"total_max_attempts": 1}),
        )

    def upload(self, folder, prefix, bucket=PRIVATE):
        for path in filter(lambda path: path.is_file(), folder.rglob("*")):
            self.client.upload_file(str(path), bucket, f"{prefix}/{path.relative_to(folder)}")
        return f"s3://{bucket}/{prefix}"

    def start(self):
        owner = {"credentials": [{"accessKey": _KEY, "secretKey": _SECRET}], "actions": ["Admin"]}
        anyone = {"name": "anonymous", "actions": [f"Read:{PUBLIC}", f"List:{PUBLIC}"]}
        (self._folder / "s3.json").write_text(
            json.dumps({"identities": [{"name": "owner", **owner}, anyone]})
        )
        options = {
            **self._ports,
            "ip": "127.0.0.1",
            "ip.bind": "127.0.0.1",
            "dir": self._folder,
            "master.telemetry": "false",
            "master.peers": "none",
            "master.volumeSizeLimitMB": 64,
            "volume.max": 50,
            "s3": "true",
            "s3.config": "s3.json",
            "s3.port.iceberg": 0,
        }
        self._process = subprocess.Popen(
            [need("weed"), "server", *(f"-{name}={value}" for name, value in options.items())],
            cwd=self._folder,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        )
        deadline = time.monotonic() + 90
        while not self._serves():
            if time.monotonic() > deadline or self._process.poll() is not None:
                self.kill()
                raise TimeoutError("SeaweedFS did not start.")
            time.sleep(0.1)

    def kill(self):
        self._process.kill()
        self._process.wait()

    def _serves(self):
        try:
            for bucket in {PRIVATE, PUBLIC} - {
                each["Name"] for each in self.client.list_buckets()["Buckets"]
            }:
                self.client.create_bucket(Bucket=bucket)
            self.client.put_object(Bucket=PRIVATE, Key="probe", Body=b"x" * 4096)
        except Exception:
            return False
        return True

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.kill()
