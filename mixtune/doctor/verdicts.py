"""What the facts mean, and how to mend what is wrong. Pure."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

from mixtune.cluster.capacity import UNLIMITED
from mixtune.doctor.facts import AllReduce, Finding, Machine, Pool
from mixtune_trainers.sizing.devices import KERNEL_ADVICE

GPU_CHECK = "On a new kind of GPU, first run `make gpu-check` in a checkout: it checks gradients, memory and speed."
_NAMES_SHOWN = 3


def on_nodes(nodes: Sequence[Machine]) -> Iterator[Finding]:
    for error, names in _grouped(nodes, lambda node: node.error):
        fix = "Run the same image on every node. If it is the same, see that node's logs in Ray's dashboard."
        yield Finding(check="nodes", level="failed", message=f"{names} cannot run mixtune: {error}", fix=fix)


def on_versions(here: Machine, nodes: Sequence[Machine]) -> Iterator[Finding]:
    def differences(node: Machine) -> str:
        other = {name: version for name, version in node.versions.items() if version != here.versions.get(name)}
        return ", ".join(f"{name} {version} (here {here.versions.get(name)})" for name, version in other.items())

    for difference, names in (skewed := _grouped(nodes, differences)):
        fix = "Run the API and all nodes from one image. After an upgrade, delete the pods that still have the old one."
        yield Finding(check="versions", level="failed", message=f"{names}: {difference}.", fix=fix)
    if not skewed:
        listed = ", ".join(f"{name} {version}" for name, version in here.versions.items())
        yield Finding(check="versions", level="ok", message=f"{listed}{', here and on every node' * bool(nodes)}.")


def on_devices(nodes: Sequence[Machine], pools: Sequence[Pool]) -> Iterator[Finding]:
    def fault(node: Machine) -> str | None:
        if node.gpus_usable >= node.gpus_offered:
            return None
        build = f"for {node.torch_build}" if node.torch_build else "for CPUs only"
        return f"Ray offers {node.gpus_offered} GPUs, but PyTorch, built {build}, can use {node.gpus_usable}"

    for problem, names in _grouped(nodes, fault):
        fix = "Build the image with the TORCH_BUILD for these GPUs, and check that the node's driver is new enough."
        yield Finding(check="devices", level="failed", message=f"{names}: {problem}.", fix=fix)
    for problem, names in _grouped(nodes, lambda node: node.kernel_fault):
        yield Finding(check="devices", level="failed", message=f"{names}: {problem}.", fix=KERNEL_ADVICE)
    for problem, names in _grouped(nodes, lambda node: node.unused_gpu):
        yield Finding(check="devices", level="warning", message=f"{names} has {problem}.")
    if pools:
        advice = GPU_CHECK if any("GPU" in pool.name for pool in pools) else None
        yield Finding(check="devices", level="ok", message="; ".join(map(_described, pools)) + ".", fix=advice)
    else:
        fix = "Add worker nodes, or on Kubernetes a worker group with maxReplicas above 0."
        yield Finding(check="devices", level="failed", message="No node takes work, and none can start.", fix=fix)


def on_all_reduce(result: AllReduce) -> Finding:
    check = "all-reduce"
    if not result.nodes:
        fix = "To wait for two, and have the autoscaler start them, add --wait 600."
        message = f"Fewer than two nodes have a free {result.kind.upper()}."
        return Finding(check=check, level="skipped", message=message, fix=fix)
    if result.error:
        fix = "Let the nodes reach each other on all ports. If they have several networks, name the right one in "
        message = f"It failed between {result.nodes} nodes: {result.error}"
        return Finding(
            check=check, level="failed", message=message, fix=fix + "NCCL_SOCKET_IFNAME and GLOO_SOCKET_IFNAME."
        )
    message = f"{result.bytes_per_second * 8 / 1e9:,.1f} Gbit/s between {result.nodes} nodes, over {result.network}."
    if result.network != "Socket":
        return Finding(check=check, level="ok", message=message)
    if result.has_rdma:
        fix = "Give the pods the devices and IPC_LOCK (k8s/components/rdma), and check NCCL_IB_DISABLE and NCCL_IB_HCA."
        message += " The nodes have RDMA adapters, but NCCL fell back to TCP."
    else:
        fix = "Keep each job on one node, or use nodes with InfiniBand or RoCE."
        message += " That is TCP: jobs that span nodes will wait for the network, most of all under ZeRO-3."
    return Finding(check=check, level="warning", message=message, fix=fix)


def on_storage(storage: str, nodes: Sequence[Machine]) -> Iterator[Finding]:
    if "://" in storage:
        fix = (
            "Give every node the same credentials and AWS_ENDPOINT_URL, with the right to list, read, write and delete."
        )
    else:
        fix = "Mount the same volume at that path on every node, writable by Ray's user, or use a bucket."
    for error, names in (failed := _grouped(nodes, lambda node: node.storage_error)):
        yield Finding(check="storage", level="failed", message=f"{names} cannot use {storage}: {error}.", fix=fix)
    if not failed:
        where = "here and on every node" if nodes else "here"
        yield Finding(check="storage", level="ok", message=f"{storage} can be read and written {where}.")


def on_hub(machines: Sequence[Machine]) -> Iterator[Finding]:
    groups = _grouped(machines, lambda machine: f"{hub.state}\n{hub.detail}" if (hub := machine.hub) else None)
    for outcome, names in groups:
        state, _, detail = outcome.partition("\n")
        level, message, fix = {
            "signed in": ("ok", "It accepts HF_TOKEN.", None),
            "anonymous": ("ok", "It answers. The operator has no HF_TOKEN, so gated models need a team's.", None),
            "offline": ("skipped", "HF_HUB_OFFLINE is set.", None),
            "refused": (
                "failed",
                f"It refuses HF_TOKEN ({detail}).",
                "Make a new token, and restart the pods with it.",
            ),
            "unreachable": (
                "failed",
                f"No answer from {detail}.",
                "Allow outgoing HTTPS, or set HTTPS_PROXY or HF_ENDPOINT. To do without the Hub, set HF_HUB_OFFLINE=1.",
            ),
        }[state]
        message = f"{names}: {message}" if len(groups) > 1 else message
        yield Finding.model_validate({"check": "hub", "level": level, "message": message, "fix": fix})


def _described(pool: Pool) -> str:
    limit = "without limit" if pool.ceiling >= UNLIMITED else f"to {pool.ceiling}"
    return f"{pool.up} x {pool.name} up" + f", can grow {limit}" * (pool.ceiling > pool.up)


def _grouped(machines: Sequence[Machine], trait: Callable[[Machine], str | None]) -> list[tuple[str, str]]:
    """Each trait that occurs, with the machines that have it: a hundred nodes with one fault are one finding."""
    names = defaultdict(list)
    for machine in machines:
        if found := trait(machine):
            names[found].append(machine.name)
    return [
        (found, ", ".join(all_[:_NAMES_SHOWN]) + f" and {len(all_) - _NAMES_SHOWN} more" * (len(all_) > _NAMES_SHOWN))
        for found, all_ in names.items()
    ]
