"""Which GPUs a machine has, and which each worker gets, through Ray's own accelerator code on pretended machines."""

import os
from types import SimpleNamespace
from unittest import mock

import pytest
import ray
from ray._private import accelerators, utils
from ray._private.resource_and_label_spec import ResourceAndLabelSpec
from ray._private.worker import Worker
from ray.runtime_context import RuntimeContext
from ray.train.v2._internal.callbacks.accelerators import _share_cuda_visible_devices

from mixtune.cluster import gpus
from mixtune.cluster.gpus import CUDA, HIP, ROCR
from mixtune.cluster.network import name_gloo_interface
from mixtune.errors import UserError
from mixtune_trainers.driver import placement, worker_process
from mixtune_trainers.sizing.devices import torch_device


class Machine:
    def __init__(self, root, monkeypatch):
        self.root, self._monkeypatch, self.vendor = root, monkeypatch, None

    def write(self, name, text=""):
        (self.root / name).parent.mkdir(parents=True, exist_ok=True)
        (self.root / name).write_text(text)

    def nvidia(self, count):
        for index in range(count):
            self.write(f"dev/nvidia{index}")
        self.ray_finds(accelerators.NvidiaGPUAcceleratorManager, count)

    def amd(self, *gibibytes, amdsmi=False):
        """A GPU of None is the host's, and not this container's."""
        self.vendor = "amd"
        self.write("dev/kfd")
        self.write("sys/class/kfd/kfd/topology/nodes/0/properties", "simd_count 0\ndrm_render_minor 0\n")
        for minor, size in enumerate(gibibytes, 128):
            self.write(
                f"sys/class/kfd/kfd/topology/nodes/{minor - 120}/properties",
                f"simd_count 8\ndrm_render_minor {minor}\n",
            )
            if size:
                self.write(f"dev/dri/renderD{minor}")
                self.write(f"sys/class/drm/renderD{minor}/device/mem_info_vram_total", f"{int(size * 2**30)}\n")
        self.ray_finds(accelerators.AMDGPUAcceleratorManager, len(gibibytes) * amdsmi)

    def ray_finds(self, manager, count):
        self._monkeypatch.setattr(manager, "get_current_node_num_accelerators", lambda: count)

    def visible(self):
        """As the vendors' runtimes read the variables."""
        return (os.environ.get(HIP) if self.vendor == "amd" and HIP in os.environ else os.environ[CUDA]).split(",")


@pytest.fixture
def machine(tmp_path, monkeypatch):
    monkeypatch.setattr(gpus, "ROOT", tmp_path)
    remembered = vars(accelerators.get_accelerator_manager_for_resource)
    made = Machine(tmp_path, monkeypatch)
    for manager in accelerators.get_all_accelerator_managers():
        made.ray_finds(manager, 0)
    with mock.patch.dict(os.environ), mock.patch.dict(remembered, clear=True):
        for variable in (CUDA, HIP, ROCR):
            os.environ.pop(variable, None)
        yield made


class RayWorker:
    """A process that the raylet has started and given one of the node's slots."""

    def __init__(self, slot):
        self.environment = dict(os.environ)
        worker = SimpleNamespace(
            core_worker=SimpleNamespace(resource_ids=lambda: {"GPU": [(slot, 1.0)]}),
            original_visible_accelerator_ids=utils.get_visible_accelerator_ids(),
            check_connected=lambda: None,
        )
        worker.get_accelerator_ids_for_accelerator_resource = (
            Worker.get_accelerator_ids_for_accelerator_resource.__get__(worker)
        )
        self._context = RuntimeContext(worker)
        self.execute_async(utils.set_visible_accelerator_ids)
        self.metadata = SimpleNamespace(node_id="node", accelerator_ids=self._context.get_accelerator_ids())

    def execute_async(self, function, **arguments):
        with mock.patch.dict(os.environ, self.environment, clear=True):
            with mock.patch.object(ray, "get_runtime_context", return_value=self._context):
                result = function(**arguments)
            self.environment = dict(os.environ)
        return result


def job_on(machine, slots):
    """For each worker, the GPU that it computes on and all that it sees."""

    def start():
        worker_process.prepare_process("gpu")
        return machine.visible()[worker_process.own_gpu()], sorted(machine.visible())

    workers = [RayWorker(slot) for slot in slots]
    with mock.patch.object(ray, "get"), mock.patch.object(ray.util, "get_node_ip_address", return_value="127.0.0.1"):
        _share_cuda_visible_devices(workers)
        return [worker.execute_async(start) for worker in workers]


@pytest.mark.parametrize("chosen", [None, "7,5,3,1"], ids=["all", "some"])
@pytest.mark.parametrize("kind", ["nvidia", "amd", "amd with amdsmi", "amd under ray start"])
def test_two_jobs_on_one_node_each_see_their_own_gpus_and_each_worker_takes_its_own(machine, kind, chosen):
    if kind == "nvidia":
        machine.nvidia(8)
    else:
        machine.amd(*[192] * 8, amdsmi="amdsmi" in kind)
    if chosen:
        os.environ[CUDA if kind == "nvidia" else HIP] = chosen
    ids = (chosen or "0,1,2,3,4,5,6,7").split(",")
    told = len(ids) if "ray start" in kind else gpus.offer_amd_gpus()
    assert ResourceAndLabelSpec._get_current_node_accelerator(told, {})[1] == len(ids)
    for slots in ([2, 0], [1, 3]):
        own = [ids[slot] for slot in slots]
        assert job_on(machine, slots) == [(one, sorted(own)) for one in own]


@pytest.mark.parametrize(
    ("sizes", "variables", "ids"),
    [
        ((None, 192, None, 192), {}, ["0", "1"]),
        ((0.5, 24), {}, ["1"]),
        ((0.5,), {}, []),
        ((192, 192, 192), {ROCR: "2,1"}, ["0", "1"]),
        ((192, 192), {CUDA: ""}, []),
    ],
    ids=["in a container", "beside the processor's graphics", "only those", "rocr", "hidden"],
)
def test_amd_gpus_are_numbered_as_hip_numbers_them(machine, sizes, variables, ids):
    machine.amd(*sizes)
    os.environ.update(variables)
    assert gpus.amd_gpus() == ids


def test_a_gpu_that_ray_does_not_offer_never_means_the_cpu_in_silence(machine):
    def refusal():
        with pytest.raises(UserError, match=r"set compute\.device: cpu") as error:
            placement._devices_here("cpu", chosen=False)
        return error.value.message

    assert placement._devices_here("cpu", chosen=False).kind == "cpu"
    machine.write("sys/bus/pci/devices/0000:01:00.0/vendor", "0x10de\n")
    machine.write("sys/bus/pci/devices/0000:01:00.0/class", "0x030200\n")
    assert "Install the driver" in refusal()
    (machine.root / "sys/bus/pci/devices/0000:01:00.0/driver").symlink_to("../../drivers/nvidia")
    assert gpus.unused_gpu() is None  # The host's, which this container was not given.
    machine.amd(192, 192)
    assert "--num-gpus 2" in refusal()
    machine.nvidia(1)
    assert "nvidia-smi" in refusal()
    assert placement._devices_here("cpu", chosen=True).kind == "cpu"
    os.environ[CUDA] = ""
    assert placement._devices_here("cpu", chosen=False).kind == "cpu"


def test_nor_does_it_for_work_outside_ray(machine, monkeypatch):
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    assert torch_device("auto").type == "cpu"
    machine.amd(24)
    assert torch_device("cpu").type == "cpu"
    with pytest.raises(UserError, match="Install a CUDA or ROCm build"):
        torch_device("auto")


def test_gloo_is_told_the_interface_of_rays_address_unless_one_is_named(monkeypatch):
    interfaces = {"lo": "127.0.0.1", "eth1": "10.0.0.7", "ib0": "10.1.0.7"}
    monkeypatch.setattr("psutil.net_if_addrs", lambda: {k: [SimpleNamespace(address=v)] for k, v in interfaces.items()})
    monkeypatch.delenv("GLOO_SOCKET_IFNAME")
    for address in ("10.0.0.7", "10.1.0.7"):
        name_gloo_interface(address)
        assert os.environ["GLOO_SOCKET_IFNAME"] == "eth1"
