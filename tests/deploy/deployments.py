"""Reads the files of a deploy folder, through the tools that will read them in use."""

import json
import os
import re
import shlex
import subprocess
from pathlib import Path

import yaml

ROOT = Path(__file__).parents[2]
DEPLOY = ROOT / "deploy"


def output(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, timeout=120, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def kubernetes(overlay, deploy=DEPLOY):
    """The rendered objects, by kind."""
    text = output("kustomize", "build", deploy / "kubernetes" / overlay)
    rendered = list(yaml.safe_load_all(text))
    objects = {item["kind"]: item for item in rendered}
    assert len(objects) == len(rendered), "two objects of one kind"
    return objects


def pod(objects, kind="Deployment"):
    return objects[kind]["spec"]["template"]["spec"]


def pod_environment(objects, kind="Deployment"):
    (container,) = pod(objects, kind)["containers"]
    environment = {}
    for variable in container["env"]:
        if "valueFrom" in variable:
            amounts, name = variable["valueFrom"]["resourceFieldRef"]["resource"].split(".")
            environment[variable["name"]] = container["resources"][amounts][name]
        else:
            environment[variable["name"]] = variable["value"]
    return environment


def compose(*files, deploy=DEPLOY, **variables):
    """The merged project. Compose validates it against its specification's schema."""
    command = ["docker-compose", *(f"--file={deploy / file}" for file in files)]
    return json.loads(output(*command, "config", "--format=json", env=os.environ | variables))


def instructions(name, deploy=DEPLOY):
    """The arguments of each such instruction in the Dockerfile's last stage."""
    stage = (deploy / "Dockerfile").read_text().replace("\\\n", "").rpartition("\nFROM ")[2]
    return re.findall(rf"^{name} (.*)", stage, re.MULTILINE)


def image_environment(deploy=DEPLOY):
    words = shlex.split(" ".join(instructions("ENV", deploy)))
    return dict(word.split("=", 1) for word in words)
