"""Real runs that are stopped and hurt, beside the same run left alone."""

import re
import signal

import psutil
import pytest

from mixtune.spec import load_spec
from tests.support.cluster import Cluster
from tests.support.local_run import LocalRun
from tests.support.programs import free_port, require, titled, wait_until
from tests.support.runs import Training, mixed_spec
from tests.support.training import layout

pytestmark = pytest.mark.slow
ENDLESS = {"steps": 100_000, "learning_rate": 1e-4, "schedule": "constant", "warmup": 0}


def assert_as_if_left_alone(run, spec, folder):
    steps = run.steps
    whole = LocalRun(load_spec(spec), folder).train(layout(), stop_at=len(steps)).steps
    assert [event.batch_digest for event in steps] == [event.batch_digest for event in whole]
    assert [event.loss for event in steps] == pytest.approx([event.loss for event in whole], abs=1e-4)
    assert [event.seq for event in run.events()] == list(range(1, len(run.events()) + 1))


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_an_embedded_ray_stays_on_loopback_and_a_second_ctrl_c_exits_at_once_and_leaves_nothing(tiny_model, tmp_path):
    spec, trace = mixed_spec(tmp_path, tiny_model, train=ENDLESS, compute={"workers": 2}), tmp_path / "trace"
    strace = [require("strace"), "-f", "--seccomp-bpf", "-qq", "-e", "trace=connect,sendmmsg", "-o", str(trace)]
    proxy = f"127.0.0.1:{free_port()}"
    with Training(None, spec, tmp_path / "run", prefix=strace, env={"grpc_proxy": f"http://{proxy}"}) as run:
        run.wait_for("step")
        family = [one for one in psutil.Process(run.process.pid).children(recursive=True) if not is_gone(one)]
        listening = {c.laddr.ip for p in family if not is_gone(p) for c in p.net_connections() if c.status == "LISTEN"}
        [driver] = psutil.Process(run.process.pid).children()
        worker = titled("RayTrainWorker", run.process.pid)[0]
        worker.suspend()  # The step never ends, so only the second signal can end the command.
        driver.send_signal(signal.SIGINT)
        wait_until(lambda: "Saving after this step" in run.output)
        driver.send_signal(signal.SIGINT)
        run.finish(130)
    assert "Stopped at once" in run.output
    assert listening <= {"127.0.0.1", "::ffff:127.0.0.1", "::1"}
    contacted = set(re.findall(r'(?:inet_addr\(|inet_pton\(AF_INET6, )"([^"]+)"', trace.read_text()))
    assert contacted
    assert contacted <= {"127.0.0.1", "::ffff:127.0.0.1", "::1"}
    assert f"htons({proxy.partition(':')[2]})" not in trace.read_text()
    wait_until(lambda: all(map(is_gone, family)), 30, "the embedded Ray to end")


@pytest.mark.timeout(1800)
def test_a_run_in_a_bucket_survives_the_loss_of_each_of_its_parts(tiny_model, tmp_path, s3_bucket):
    settings = {"train": ENDLESS, "checkpoints": {"every": 10}, "compute": {"workers": [1, 2], "zero_stage": 2}}
    spec = mixed_spec(tmp_path, tiny_model, **settings)

    def restarted(cause, workers):
        """Waits for a restart after now with this cause, and for progress with that many workers."""
        nonlocal seen
        seen = run.wait_for("status", seen, status="restarting", reason=lambda reason: cause in reason).seq
        seen = run.wait_for("status", seen, status="running", workers=workers).seq
        seen = run.wait_for("checkpoint", seen).seq

    with Cluster(2) as cluster:
        with Training(cluster, spec, s3_bucket, env={"MIXTUNE_STALL_SECONDS": "25"}) as run:
            seen = run.wait_for("checkpoint").seq
            cluster.processes("RayTrainWorker")[0].kill()
            restarted("", workers=2)
            cluster.processes("TrainController")[0].kill()
            restarted("", workers=2)
            cluster.remove_node(cluster.nodes[0])
            restarted("", workers=1)
            cluster.processes("RayTrainWorker")[0].suspend()
            restarted("hung", workers=1)
            cluster.processes("_Feed")[0].kill()
            restarted("", workers=1)
            cluster.add_node()
            restarted("more workers", workers=2)
            cluster.drain(cluster.nodes[0], seconds=600)
            restarted("drained", workers=1)
            said = len(run.output)
            run.process.send_signal(signal.SIGINT)
            run.finish(130)
        wait_until(lambda: not cluster.processes("RayTrainWorker"), 30, "the workers to end")
    assert (run.summary.status, run.summary.steps) == ("stopped", run.steps[-1].step)
    assert run.events("checkpoint")[-1].step == run.steps[-1].step
    assert "Traceback" not in run.output[said:]
    assert_as_if_left_alone(run, spec, tmp_path / "whole")
