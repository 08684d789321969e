"""Run Python beside an S3 server on 127.0.0.1 that has the bucket "runs".

with_minio.py MINIO FOLDER ARGUMENT...

Start it in a network namespace of its own. Clients get the endpoint, region and keys through
fsspec's settings.
"""

import json
import os
import subprocess
import sys
import time
import urllib.request

os.environ.update(AWS_EC2_METADATA_DISABLED="true", AWS_CONFIG_FILE=os.devnull, no_proxy="*")
ENDPOINT, KEY, SECRET = "http://127.0.0.1:9000", "test-key", "test-secret"
OPTIONS = {"endpoint_url": ENDPOINT, "key": KEY, "secret": SECRET}
OPTIONS["client_kwargs"] = {"region_name": "us-east-1"}
minio, folder, *arguments = sys.argv[1:]
settings = {"MINIO_ROOT_USER": KEY, "MINIO_ROOT_PASSWORD": SECRET, "HOME": folder}
settings |= {"MINIO_UPDATE": "off", "MINIO_BROWSER": "off", "MINIO_CALLHOME_ENABLE": "off"}
command = [minio, "server", "--quiet", "--address", "127.0.0.1:9000", f"{folder}/data"]
with subprocess.Popen(command, env=settings, stdout=sys.stderr) as server:
    try:
        import s3fs

        for _ in range(300):
            try:
                urllib.request.urlopen(f"{ENDPOINT}/minio/health/cluster", timeout=1)
                break
            except OSError:
                time.sleep(0.1)
        s3fs.S3FileSystem(**OPTIONS).mkdir("runs")
        environment = {**os.environ, "FSSPEC_S3": json.dumps(OPTIONS), "MINIO_FOR_TESTS": "1"}
        code = subprocess.run([sys.executable, *arguments], env=environment).returncode
    finally:
        server.kill()
sys.exit(code)
