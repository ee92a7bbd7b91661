"""An archive on a real S3 server, SeaweedFS."""

import json
import os
import shutil
import subprocess
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
from pyarrow import fs

from archives import first_live, publish, starts
from brokers import lasting_port
from support import ask, run

KEY, SECRET = "archivist", "correct-horse-battery"


@pytest.fixture
def s3(tmp_path, monkeypatch):
    """A client of a server that has the bucket `ledger`. The environment names that server."""
    if not (weed := shutil.which("weed")):
        assert os.environ.get("RESLEDGER_REQUIRE_S3") != "1", "weed is not on the PATH"
        pytest.skip("SeaweedFS's weed is not on the PATH")
    (folder := tmp_path / "weed").mkdir()
    credentials = [{"accessKey": KEY, "secretKey": SECRET}]
    user = {"name": KEY, "credentials": credentials, "actions": ["Admin", "Read", "Write", "List"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [user]}))
    parts = "master", "volume", "filer", "s3"
    ports = {f"{part}.port{kind}": lasting_port() for part in parts for kind in ("", ".grpc")}
    options = {
        **ports,
        **dict.fromkeys(["ip", "ip.bind", "s3.ip.bind"], "127.0.0.1"),
        "dir": folder,
        "s3": "true",
        "s3.config": folder / "s3.json",
        "s3.port.iceberg": 0,
        "master.telemetry": "false",
        "master.volumeSizeLimitMB": 16,
        "volume.max": 32,
        "volume.minFreeSpace": "0",
    }
    endpoint = f"http://127.0.0.1:{ports['s3.port']}"
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    for name, value in {
        "EC2_METADATA_DISABLED": "true",
        "ENDPOINT_URL": endpoint,
        "REGION": "us-east-1",
        "ACCESS_KEY_ID": KEY,
        "SECRET_ACCESS_KEY": SECRET,
    }.items():
        monkeypatch.setenv(f"AWS_{name}", value)
    command = [weed, "server", *(f"-{name}={value}" for name, value in options.items())]
    with (
        (folder / "output").open("w") as output,
        subprocess.Popen(command, cwd=folder, stdout=output, stderr=output) as server,
    ):
        try:
            client = fs.S3FileSystem(
                access_key=KEY,
                secret_key=SECRET,
                region="us-east-1",
                endpoint_override=endpoint,
                allow_bucket_creation=True,
            )
            deadline = time.monotonic() + 90
            while True:
                assert server.poll() is None, (folder / "output").read_text()
                assert time.monotonic() < deadline, (folder / "output").read_text()
                with suppress(OSError):
                    client.create_dir("ledger")
                    with client.open_output_stream("ledger/ready") as stream:
                        stream.write(b"yes")
                    break
                time.sleep(0.2)
            sockets = psutil.Process(server.pid).net_connections()
            assert {one.laddr.ip for one in sockets if one.status == "LISTEN"} == {"127.0.0.1"}
            yield client
        finally:
            server.kill()
            for port in ports.values():  # It has no option for where most of these go.
                for socket in Path("/tmp").glob(f"seaweedfs-*-{port}.sock"):
                    socket.unlink()


async def test_an_archive_on_s3(s3, embedded_log, tmp_path):
    def archive(place, *arguments, **options):
        return run("archive", "--from", embedded_log, "--to", place, *arguments, **options)

    await publish(embedded_log, starts(range(10)))
    jobs, place = ask("jobs", embedded_log), "s3://ledger/old records/"
    wrong = {**os.environ, "AWS_SECRET_ACCESS_KEY": "hunter2"}
    said = archive(place, "--before", 3, env=wrong, status=1).stderr
    assert "cannot write s3://" in said
    assert "hunter2" not in said
    assert await first_live(embedded_log) == [0]

    archive(tmp_path / "folder", "--before", 3)
    assert "Archived 3 records to s3://ledger/old records," in archive(place, "--before", 6).stdout
    shutil.rmtree(tmp_path / "folder")
    assert "Checked 2 files" in archive(place, "--before", 8, "--check").stdout
    assert (await first_live(embedded_log), ask("jobs", embedded_log)) == ([8], jobs)
    stored = Path(embedded_log).read_bytes()
    assert not any(word.encode() in stored for word in (KEY, SECRET, "127.0.0.1"))
    assert "cannot read s3://" in run("jobs", "--from", embedded_log, env=wrong, status=1).stderr

    file, *_ = s3.get_file_info(fs.FileSelector("ledger/old records/ledger"))
    with s3.open_output_stream(file.path) as stream:
        stream.write(bytes(file.size))
    assert f"{file.path} is damaged" in run("jobs", "--from", embedded_log, status=1).stderr
    s3.delete_file(file.path)
    assert f"{file.path} is missing" in run("jobs", "--from", embedded_log, status=1).stderr
    assert f"{file.path} is missing" in archive(place, "--before", 9, status=1).stderr
