"""Builds a Job's manifests as plain values. It contacts no cluster, and reads only the config and the `--pod` file.

The Job is named after the run folder, so a run has only one. The merged config goes into a ConfigMap, and whatever may
be a secret into a Secret. Crashed pods are replaced until `launch.max_failures` plus twice the number of pods have
failed.
"""

import hashlib
import json
import math
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

import yaml

from longstride.data.base.errors import Exit, InputError
from longstride.data.base.lock import NODE_VARIABLE
from longstride.data.base.redaction import HIDDEN, hide_known, is_secret, map_texts, without_credentials
from longstride.data.base.schema import WITH_SECRETS, is_url
from longstride.tools.launch.backends.base import python_command
from longstride.tools.launch.backends.handover import OVERRIDE_PREFIX, may_show
from longstride.tools.launch.backends.kubernetes import pod
from longstride.tools.launch.cluster import named_variables
from longstride.tools.launch.logs import LOGS
from longstride.tools.launch.options import LaunchOptions
from longstride.trainer.config import Config
from longstride.trainer.config.loader import apply_overrides, read_values, validate
from longstride.trainer.config.private import require_secrets
from longstride.trainer.config.yaml_text import read_yaml

Object = dict[str, Any]
JOB_LABEL, CONTAINER = "longstride/job", "longstride"
_CONFIG_FOLDER, _GPU = "/etc/longstride", "nvidia.com/gpu"
_MOST_PODS = 100_000
"""Kubernetes' limit for an Indexed Job."""
_TOLERATION = re.compile(r"([\w./-]+)(?:=([\w.-]*))?(?::(NoSchedule|PreferNoSchedule|NoExecute))?")


@dataclass(frozen=True)
class Manifests:
    job: Object
    others: list[Object]
    secret: Object
    """The Secret, which is never printed. Its `stringData` may be empty."""
    hidden_keys: list[str]
    """The config keys whose values are in the Secret."""
    run_dir: PurePosixPath

    @property
    def name(self) -> str:
        return str(self.job["metadata"]["name"])

    def to_yaml(self) -> str:
        return yaml.dump_all([*self.others, self.job], Dumper=_Dumper, sort_keys=False, width=math.inf)


def make_manifests(
    command: str, source: str, overrides: Sequence[str], flags: Sequence[str], options: LaunchOptions
) -> Manifests:
    """Build a Job that runs `longstride COMMAND`. The config's paths are those of the pods, so none is opened here."""
    if not options.image or not options.volume:
        raise InputError("--kubernetes needs --image, and --volume CLAIM:PATH for storage that all pods share.")
    values = apply_overrides(read_values(source), overrides)
    config, mounts = validate(Config, values, source), _mounts(options.volume)
    here = PurePosixPath(os.getcwd())
    folder = here if any(map(here.is_relative_to, mounts)) else next(iter(mounts))
    run_dir = _on_a_volume("run.dir", (values["run"] or {}).get("dir", "runs/default"), folder, mounts)
    if config.checkpoint.archive.path and not is_url(archive := values["checkpoint"]["archive"]["path"]):
        _on_a_volume("checkpoint.archive.path", archive, folder, mounts)
    nodes = options.nodes or math.ceil((options.processes or 1) / (options.processes_per_host or 1))
    options.per_host(nodes)
    if (pods := nodes + (options.spare_nodes or 0)) > _MOST_PODS:
        raise InputError(f"A Job has at most {_MOST_PODS:,} pods, and this asks for {pods:,}.")

    stem = re.sub(r"^[^a-z]+|[^a-z0-9]+", "-", run_dir.name.lower())[:32].strip("-") or "run"
    name = f"{stem}-{hashlib.sha256(bytes(run_dir)).hexdigest()[:6]}" + f"-{command}" * (command != "launch")
    labels = {"app.kubernetes.io/name": "longstride", "app.kubernetes.io/instance": stem, JOB_LABEL: name}
    labels = _pairs("label", options.label) | labels
    metadata = {"name": name, **({"namespace": options.namespace} if options.namespace else {}), "labels": labels}

    hidden_keys = _take_secrets(values, config)
    given = named_variables(options)
    hidden = {name: value for name, value in given.items() if not may_show(name, value)}
    hidden |= {f"{OVERRIDE_PREFIX}{number}": value for number, value in enumerate(hidden_keys.values(), 1)}
    shown = {name: value for name, value in given.items() if name not in hidden} | {
        pod.CONTACT_FILE: f"{run_dir}/{LOGS}/{name}.contact",
        pod.PODS: str(pods),
        pod.PATIENCE: str(config.launch.heartbeat_timeout),
        **({} if command == "launch" else {pod.ONCE: "1"}),
    }
    passed_on = options.flags("processes", "processes_per_host", "devices_per_process", "spare_nodes")
    arguments = [command, "--in-pods", *passed_on, *flags, f"{_CONFIG_FOLDER}/config.yaml"]
    port = config.launch.metrics_port if command == "launch" else None
    container = {
        "name": CONTAINER,
        "image": options.image,
        "command": python_command(pod.__name__, _literal(options.python or "python3")),
        "args": [*map(_literal, arguments), *(f"{key}={HIDDEN}" for key in hidden_keys)],
        "workingDir": str(folder),
        "env": _environment(shown, list(hidden), name),
        "envFrom": [{"secretRef": {"name": secret}} for secret in options.secret or ()],
        "ports": [{"name": "metrics", "containerPort": port}] if port else [],
        "resources": {"limits": _limits(options)},
        "terminationMessagePolicy": "FallbackToLogsOnError",
    }
    template = {
        "metadata": {"labels": labels},
        "spec": _without_empty(_pod_spec(name, container, mounts, config, options)),
    }
    if options.pod:
        template = _merged(template, _read_patch(Path(options.pod)))
    job = {"apiVersion": "batch/v1", "kind": "Job", "metadata": metadata, "spec": _job_spec(pods, template, config)}
    service = {"clusterIP": "None", "selector": {JOB_LABEL: name}, "publishNotReadyAddresses": True}
    service |= {"ports": [{"name": "metrics", "port": port}]} if port else {}
    text = yaml.safe_dump(values, sort_keys=False, allow_unicode=True)
    others = [
        {"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": {"config.yaml": text}},
        {"apiVersion": "v1", "kind": "Service", "metadata": metadata, "spec": service},
    ]
    map_texts([job, values], _refuse_secret)
    secret = {"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "stringData": hidden}
    return Manifests(job, others, secret, list(hidden_keys), run_dir)


def _job_spec(pods: int, template: Object, config: Config) -> Object:
    def on_exit(action: str, code: int) -> Object:
        return {"action": action, "onExitCodes": {"containerName": CONTAINER, "operator": "In", "values": [int(code)]}}

    disrupted = {"action": "Ignore", "onPodConditions": [{"type": "DisruptionTarget", "status": "True"}]}
    failures = config.launch.max_failures + 2 * pods
    return {
        "completionMode": "Indexed",
        "completions": pods,
        "parallelism": pods,
        "backoffLimit": failures,
        # This makes the back-off count each index separately. Otherwise evictions add up to a wait of minutes.
        "backoffLimitPerIndex": failures,
        "podFailurePolicy": {"rules": [on_exit("FailJob", pod.FINAL), disrupted, on_exit("Ignore", Exit.PREEMPTED)]},
        "successPolicy": {"rules": [{"succeededCount": 1}]},  # Only the supervisor's pod exits 0.
        "template": template,
    }


def _pod_spec(
    name: str, container: Object, mounts: Mapping[PurePosixPath, str], config: Config, options: LaunchOptions
) -> Object:
    claims = {claim: f"claim-{number}" for number, claim in enumerate(dict.fromkeys(mounts.values()))}
    places = {_CONFIG_FOLDER: "config", "/dev/shm": "shm"} | {str(path): claims[c] for path, c in mounts.items()}
    container = container | {"volumeMounts": [{"name": name, "mountPath": path} for path, name in places.items()]}
    alone = {"labelSelector": {"matchLabels": {JOB_LABEL: name}}, "topologyKey": "kubernetes.io/hostname"}
    return {
        "restartPolicy": "Never",
        "subdomain": name,
        "automountServiceAccountToken": False,
        "enableServiceLinks": False,
        # A stop may have to wait for the save before its own.
        "terminationGracePeriodSeconds": math.ceil(config.launch.warning or 2 * config.checkpoint.deadline),
        "affinity": {"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [alone]}},
        "nodeSelector": _pairs("node-selector", options.node_selector),
        "tolerations": [_toleration(text) for text in options.toleration or ()],
        "containers": [_without_empty(container)],
        "volumes": [
            {"name": "config", "configMap": {"name": name}},
            {"name": "shm", "emptyDir": {"medium": "Memory"}},
            *({"name": volume, "persistentVolumeClaim": {"claimName": claim}} for claim, volume in claims.items()),
        ],
    }


def _environment(shown: Mapping[str, str], hidden: Sequence[str], secret: str) -> list[Object]:
    uid = "metadata.labels['batch.kubernetes.io/controller-uid']"
    fields = {NODE_VARIABLE: "spec.nodeName", pod.ADDRESS: "status.podIP", pod.JOB: uid}
    return [
        *({"name": name, "valueFrom": {"fieldRef": {"fieldPath": path}}} for name, path in fields.items()),
        *({"name": name, "value": _literal(value)} for name, value in shown.items()),
        *({"name": name, "valueFrom": {"secretKeyRef": {"name": secret, "key": name}}} for name in hidden),
    ]


def _take_secrets(values: Object, config: Config) -> dict[str, str]:
    """Remove from `values` each key that may hold a secret, and return those keys with their values as JSON."""
    require_secrets("log.alert_command", config.log.alert_command)
    shared, whole = config.model_dump(mode="json"), config.model_dump(mode="json", context=WITH_SECRETS)
    return {
        f"{section}.{key}": json.dumps(values[section].pop(key), ensure_ascii=False)
        for section, keys in shared.items()
        for key, value in keys.items()
        if section != "model" and value != whole[section][key]  # The model's two dumps differ, but by no secret.
    }


def _mounts(volumes: Sequence[str]) -> dict[PurePosixPath, str]:
    mounts: dict[PurePosixPath, str] = {}
    for volume in volumes:
        claim, _, path = volume.partition(":")
        if not claim or not path.startswith("/") or not path.strip("/") or ":" in path:
            raise InputError(f"--volume takes a claim and where to mount it, like shared:/work, not {volume[:100]!r}.")
        if mounts.setdefault(PurePosixPath(os.path.normpath(path)), claim) != claim:
            raise InputError(f"--volume mounts two claims at {path[:100]}.")
    return mounts


def _on_a_volume(key: str, typed: str, folder: PurePosixPath, mounts: Mapping[PurePosixPath, str]) -> PurePosixPath:
    path = PurePosixPath(os.path.normpath(folder / typed))
    if typed.startswith("~") or not any(map(path.is_relative_to, mounts)):
        raise InputError(
            f"{key} is {typed}, which is on no --volume, so it would be lost with its pod. "
            f"Put it under {next(iter(mounts))}, or give a relative path."
        )
    return path


def _limits(options: LaunchOptions) -> dict[str, str]:
    return ({_GPU: str(options.gpus_per_node)} if options.gpus_per_node else {}) | _pairs("resource", options.resource)


def _pairs(flag: str, texts: Sequence[str] | None) -> dict[str, str]:
    if wrong := [text for text in texts or () if not re.fullmatch(r"[\w./-]+=[\w.+-]*", text, re.ASCII)]:
        raise InputError(f"--{flag} takes KEY=VALUE, of letters, digits and ._-, not {wrong[0][:100]!r}.")
    return dict(text.partition("=")[::2] for text in texts or ())


def _toleration(text: str) -> Object:
    if not (match := _TOLERATION.fullmatch(text)):
        raise InputError(f"--toleration takes KEY[=VALUE][:EFFECT], like {_GPU}:NoSchedule, not {text[:100]!r}.")
    test = {"operator": "Exists"} if match[2] is None else {"operator": "Equal", "value": match[2]}
    return {"key": match[1], **test, **({"effect": match[3]} if match[3] else {})}


def _read_patch(path: Path) -> Object:
    if not isinstance(texts := read_yaml(path), dict) or not texts or texts.keys() - {"metadata", "spec"}:
        raise InputError(f"--pod {path} must hold part of a pod's template: the keys metadata and spec, or one.")
    try:  # `read_yaml` has checked the size, but returns text. Parse again to get numbers and booleans.
        patch: Object = json.loads(json.dumps(yaml.safe_load(path.read_bytes())))
    except (yaml.YAMLError, TypeError, ValueError) as error:
        raise InputError(f"--pod {path} holds something that JSON cannot: {error}") from error
    return patch


def _merged(ours: Any, theirs: Any) -> Any:
    """Merge as a kubectl patch does: mappings by key, and list items by `name`. Other list items are appended."""
    if isinstance(theirs, dict):
        if isinstance(name := theirs.get("name"), str) and "value" in theirs and is_secret(name, str(theirs["value"])):
            raise InputError(f"--pod: {name} may be a secret, which the manifest would show. Use --secret or --env.")
        base = ours if isinstance(ours, dict) else {}
        return base | {key: _merged(base.get(key), value) for key, value in theirs.items()}
    if not isinstance(theirs, list):
        return theirs
    items = list(ours) if isinstance(ours, list) else []
    places = {item["name"]: place for place, item in enumerate(items) if isinstance(item, dict) and "name" in item}
    for item in theirs:
        if isinstance(item, dict) and (place := places.get(str(item.get("name")))) is not None:
            items[place] = _merged(items[place], item)
        else:
            items.append(_merged(None, item))
    return items


def _refuse_secret(text: str) -> str:
    if (safe := without_credentials(hide_known(text))) != text:
        raise InputError(f"The manifest would show a secret, in {safe[:200]!r}. Give it with --secret or --env.")
    return text


def _without_empty(fields: Object) -> Object:
    return {key: value for key, value in fields.items() if value not in ([], {})}


def _literal(text: str) -> str:
    """Escape `$`, since Kubernetes expands `$(NAME)` in a container's arguments and variables."""
    return text.replace("$", "$$")


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_text(self, text: str) -> yaml.ScalarNode:
        """Quote freely, since kubectl reads words such as `1e3` and `y` as numbers and booleans."""
        style = "|" if "\n" in text else None if re.fullmatch(r"[A-Za-z/][\w./-]+", text) else '"'
        return self.represent_scalar("tag:yaml.org,2002:str", text, style)


_Dumper.add_representer(str, _Dumper.represent_text)
