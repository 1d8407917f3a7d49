"""Where the service keeps things in its storage. Everything of one job or upload is in one folder."""

from dataclasses import dataclass

from mixtune.runs.folder import RunFolder
from mixtune.runs.storage import Location
from mixtune_service.store.records import JobRecord, UploadRecord


@dataclass(frozen=True)
class Places:
    root: Location

    def file_folder(self, file: UploadRecord) -> Location:
        return self.root / "files" / file.id

    def content(self, file: UploadRecord) -> Location:
        return self.file_folder(file) / file.stored_name

    def job_folder(self, job: JobRecord) -> Location:
        return self.root / "jobs" / job.id

    def bytes_of(self, job: JobRecord) -> int:
        return sum(self.job_folder(job).files().values())

    def run(self, job: JobRecord) -> RunFolder:
        return RunFolder(self.job_folder(job) / "run")

    def launch_folder(self, job: JobRecord) -> Location:
        """The spec, the token and the team's secrets of the current attempt."""
        return self.job_folder(job) / f"attempt-{job.attempt}"

    def log(self, job: JobRecord, attempt: int) -> Location:
        return self.job_folder(job) / "logs" / f"attempt-{attempt}.log"

    @property
    def all_replicas(self) -> Location:
        return self.root / "replicas"

    def replicas(self, team: str) -> Location:
        return self.all_replicas / team

    def exports(self, job: JobRecord) -> Location:
        return self.job_folder(job) / "exports"
