"""Internal: the entries of `eval.benchmarks`."""

import re


def is_task_file(task: str) -> bool:
    """A path or an upload, and not the name of a task. Such a file can name functions to run, so it counts as code."""
    return re.search(r"/|\.ya?ml\Z|\Afile-", task, re.IGNORECASE) is not None
