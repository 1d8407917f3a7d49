"""A real kube-apiserver on loopback, with KubeRay's schemas. Nothing runs pods."""

import gzip
import json
import subprocess

from tests.support.programs import free_port, require, wait_until


class ApiServer:
    def __init__(self, folder, schemas):
        self._folder = folder
        self._schemas = schemas
        self._port = free_port()
        self._processes = []

    def kubectl(self, *arguments, input=""):
        access = [f"--server=https://127.0.0.1:{self._port}", "--token=test", "--insecure-skip-tls-verify"]
        return subprocess.run(
            [require("kubectl"), *access, *arguments],
            env={"HOME": str(self._folder)},  # No configuration of the developer's own clusters.
            input=input,
            capture_output=True,
            text=True,
            check=False,
        )

    def apply(self, objects, *options):
        """What the server objects to; empty if it takes them all."""
        document = json.dumps({"apiVersion": "v1", "kind": "List", "items": objects})
        result = self.kubectl("apply", "--validate=strict", "--warnings-as-errors", "-f-", *options, input=document)
        return result.stderr if result.returncode else ""

    def _start(self):
        etcd, peer = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
        (self._folder / "tokens.csv").write_text("test,test,test,system:masters\n")
        key = [require("openssl"), "genrsa", "-out", self._folder / "key.pem", "2048"]
        subprocess.run(key, check=True, capture_output=True)
        self._run(
            "etcd",
            f"--listen-client-urls={etcd}",
            f"--advertise-client-urls={etcd}",
            f"--listen-peer-urls={peer}",
            f"--initial-advertise-peer-urls={peer}",
            f"--initial-cluster=default={peer}",
        )
        self._run(
            "kube-apiserver",
            f"--etcd-servers={etcd}",
            f"--secure-port={self._port}",
            "--bind-address=127.0.0.1",
            "--advertise-address=127.0.0.1",
            "--endpoint-reconciler-type=none",
            "--disable-admission-plugins=ServiceAccount",
            "--service-cluster-ip-range=10.96.0.0/24",
            "--cert-dir=certificates",
            "--token-auth-file=tokens.csv",
            "--service-account-issuer=https://127.0.0.1",
            "--service-account-key-file=key.pem",
            "--service-account-signing-key-file=key.pem",
        )
        wait_until(self._ready, what="kube-apiserver", pause=1)
        for schema in self._schemas:
            result = self.kubectl("create", "-f-", input=gzip.decompress(schema.read_bytes()).decode())
            assert result.returncode == 0, result.stderr
        wait_until(lambda: self.kubectl("get", "rayclusters,rayjobs").returncode == 0, what="KubeRay's schemas")

    def _run(self, name, *options):
        command = [require(name), *options]
        with (self._folder / "log").open("ab") as log:
            self._processes.append(subprocess.Popen(command, cwd=self._folder, stdout=log, stderr=log))

    def _ready(self):
        assert all(process.poll() is None for process in self._processes), (self._folder / "log").read_text()[-3000:]
        return self.kubectl("get", "--raw=/readyz").returncode == 0

    def __enter__(self):
        try:
            self._start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *error):
        for process in self._processes:
            process.kill()
            process.wait()
