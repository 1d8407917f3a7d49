"""A real PostgreSQL on loopback, with its data in a temporary folder."""

import os
import shutil
import subprocess
import sys
import tempfile
import uuid
from contextlib import suppress
from pathlib import Path

import psycopg

from tests.support.programs import free_port, require, wait_until


class Postgres:
    def __init__(self):
        folders = [Path(sys.executable).parent, *sorted(Path("/usr/lib/postgresql").glob("*/bin"), reverse=True)]
        self._programs = Path(require("initdb", *folders)).resolve().parent
        self._port = free_port()
        self._url = f"postgresql://tests@127.0.0.1:{self._port}"

    def __enter__(self):
        self._folder = tempfile.mkdtemp(prefix="mixtune-postgres-")
        options = {"cwd": self._folder, "stdout": subprocess.DEVNULL}
        if os.geteuid() == 0:  # PostgreSQL refuses to run as root.
            shutil.chown(self._folder, "nobody")
            options["user"] = "nobody"
        setup = ["--no-sync", "--username=tests", "--auth=trust", "--encoding=UTF8", "--locale=C"]
        subprocess.run([self._programs / "initdb", *setup, "data"], check=True, **options)
        listen = ["-h", "127.0.0.1", "-p", str(self._port), "-k", "", "-F"]
        self._process = subprocess.Popen(
            [self._programs / "postgres", "-D", "data", *listen], stderr=subprocess.DEVNULL, **options
        )
        wait_until(self._answers, what="PostgreSQL")
        return self

    def __exit__(self, *error):
        self._process.send_signal(2)
        self._process.wait()
        shutil.rmtree(self._folder)

    def new_database(self):
        """The URL of an empty database."""
        name = f"test_{uuid.uuid4().hex}"
        with psycopg.connect(f"{self._url}/postgres", autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name}")
        return f"{self._url}/{name}"

    def _answers(self):
        with suppress(psycopg.OperationalError):
            psycopg.connect(f"{self._url}/postgres").close()
            return True
        return False
