"""The manifests as Kustomize builds them, and the pods that come of them."""

import copy
import functools
import re
import subprocess
from pathlib import Path

import yaml

from tests.support.programs import require

ROOT = Path(__file__).parents[2]
OVERLAYS = sorted(f"overlays/{folder.name}" for folder in (ROOT / "k8s/overlays").iterdir())
EVERY_BUILD = ["base", *OVERLAYS, "rayjob"]


@functools.cache
def _built(name):
    return subprocess.check_output([require("kubectl"), "kustomize", ROOT / "k8s" / name], text=True)


class Build:
    def __init__(self, name):
        self.objects = list(yaml.safe_load_all(_built(name)))

    def all(self, kind):
        return [found for found in self.objects if found["kind"] == kind]

    def one(self, kind, name=None):
        (found,) = [found for found in self.all(kind) if name in (None, found["metadata"]["name"])]
        return found

    @property
    def ray(self):
        return self.one("RayJob")["spec"]["rayClusterSpec"] if self.all("RayJob") else self.one("RayCluster")["spec"]

    @property
    def api(self):
        return self.one("Deployment")["spec"]["template"]

    @property
    def head(self):
        return self.ray["headGroupSpec"]["template"]

    @property
    def workers(self):
        return [group["template"] for group in self.ray["workerGroupSpecs"]]

    def pods(self):
        """Every pod template as a Pod, with what its controller adds from other fields of ours."""
        head = copy.deepcopy(self.head)
        if options := self.ray.get("autoscalerOptions"):
            sidecar = {key: options.get(key) for key in ("resources", "securityContext")}
            head["spec"]["containers"].append({"name": "autoscaler", "image": container(head)["image"], **sidecar})
        templates = [head, *self.workers, *(job["spec"]["submitterPodTemplate"] for job in self.all("RayJob"))]
        for owner in (*self.all("Deployment"), *self.all("StatefulSet")):
            templates.append(template := copy.deepcopy(owner["spec"]["template"]))
            for claim in owner["spec"].get("volumeClaimTemplates", []):
                name = claim["metadata"]["name"]
                volume = {"name": name, "persistentVolumeClaim": {"claimName": name}}
                template["spec"].setdefault("volumes", []).append(volume)
        return [
            {
                **template,
                "apiVersion": "v1",
                "kind": "Pod",
                "metadata": {**template.get("metadata", {}), "name": f"p{n}"},
            }
            for n, template in enumerate(templates)
        ]

    def environment(self, template, secrets):
        """What Kubernetes gives the pod's container, where `secrets` holds each Secret's data by its name."""
        found = {}
        for source in container(template).get("envFrom", []):
            if reference := source.get("configMapRef"):
                found |= self.one("ConfigMap", reference["name"])["data"]
            elif (reference := source["secretRef"])["name"] in secrets or not reference.get("optional"):
                found |= secrets[reference["name"]]
        for variable in container(template).get("env", []):
            if "value" in variable:
                found[variable["name"]] = variable["value"]
            elif (reference := variable["valueFrom"]["secretKeyRef"])["name"] in secrets or not reference.get(
                "optional"
            ):
                found[variable["name"]] = secrets[reference["name"]][reference["key"]]
        return found


def container(template):
    return template["spec"]["containers"][0]


def documented_secrets():
    """The Secrets that the commands in the docs make, with values of our own."""
    page = (ROOT / "docs/deployment.md").read_text().replace("\\\n", "")
    return {
        name: {key: f"{name}-{key}-".ljust(40, "0") for key in re.findall(r"--from-literal=(\w+)=", options)}
        for name, options in re.findall(r"create secret generic (\S+)(.*)", page)
    }
