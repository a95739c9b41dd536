"""Prints a Job's manifests, or hands them to kubectl, which knows the user's cluster and how to log in to it."""

import contextlib
import json
import shlex
import shutil
import subprocess
import sys
import time
from collections.abc import Sequence

from longstride.data.base.errors import FaultError, InputError
from longstride.tools.console import printable
from longstride.tools.launch.backends.kubernetes.manifests import (
    CONTAINER,
    JOB_LABEL,
    Manifests,
    Object,
    make_manifests,
)
from longstride.tools.launch.dispatch import interruptible
from longstride.tools.launch.options import LaunchOptions

RESULT_MARK = "longstride-result "
"""Begins the last line of the log of `doctor` or `drill`, which has its exit code and its output."""
_POLL_SECONDS, _MOST_FAILED_POLLS = 2.0, 30


class _Kubectl:
    def __init__(self, options: LaunchOptions) -> None:
        self.words = options.command("kubectl", "kubectl")
        if not self.words or not shutil.which(self.words[0]):
            raise InputError(f"{''.join(self.words[:1])!r} is not on PATH. To only see the manifests, add --print.")
        self.words += [f"--namespace={options.namespace}"] if options.namespace else []

    def __call__(self, *arguments: str, objects: Sequence[Object] = ()) -> str:
        given = "".join(map(json.dumps, objects))
        done = subprocess.run([*self.words, *arguments], input=given, capture_output=True, text=True, errors="replace")
        if done.returncode:
            raise InputError(f"kubectl {arguments[0]} failed:\n{done.stderr.strip()}")
        return done.stdout

    def find(self, name: str) -> Object | None:
        job: Object | None = json.loads(self("get", "job", name, "--ignore-not-found", "--output=json") or "null")
        return job

    def create(self, manifests: Manifests) -> Object:
        """Create the Job, replacing an ended one of the same run. It owns the other objects, which go with it."""
        name = manifests.name
        if (earlier := self.find(name)) and not _ending(earlier):
            raise InputError(f"The Job {name} is still there. To save and end it: {self.show('delete', 'job', name)}")
        self.delete(manifests)
        job: Object = json.loads(self("create", "--filename=-", "--output=json", objects=[manifests.job]))
        owner = {"ownerReferences": [{"apiVersion": "batch/v1", "kind": "Job", "name": name, "uid": _uid(job)}]}
        others = [*manifests.others, *[manifests.secret] * bool(manifests.secret["stringData"])]
        try:
            self("create", "--filename=-", objects=[each | {"metadata": each["metadata"] | owner} for each in others])
        except BaseException:
            self.delete(manifests)
            raise
        return job

    def delete(self, manifests: Manifests) -> None:
        kinds = "job,configmap,service" + ",secret" * bool(manifests.secret["stringData"])
        self("delete", kinds, f"--selector={JOB_LABEL}={manifests.name}")

    def show(self, *arguments: str) -> str:
        return shlex.join([*self.words, *arguments])


def launch(
    source: str, overrides: Sequence[str], flags: Sequence[str], options: LaunchOptions, only_print: bool
) -> None:
    manifests = make_manifests("launch", source, overrides, flags, options)
    if not only_print:
        (kubectl := _Kubectl(options)).create(manifests)
        print(printable(f"Created the Job {manifests.name}. Its run folder is {manifests.run_dir}"))
        print(kubectl.show("logs", f"--selector={JOB_LABEL}={manifests.name}", "--tail=20"))
        return
    print(manifests.to_yaml(), end="")
    if names := ", ".join(manifests.secret["stringData"]):
        keys = ", ".join(manifests.hidden_keys)
        print(
            f"Values that may be secrets are left out. To apply this yourself, create the Secret {manifests.name} "
            f"with the keys {names}." + f" The numbered ones hold {keys}." * bool(keys),
            file=sys.stderr,
        )


def has_job(source: str, overrides: Sequence[str], options: LaunchOptions) -> bool:
    """Whether the Job that `launch` made for this run has yet to end."""
    job = _Kubectl(options).find(make_manifests("launch", source, overrides, (), options).name)
    return job is not None and not _ending(job)


def run_once(command: str, source: str, overrides: Sequence[str], flags: Sequence[str], options: LaunchOptions) -> int:
    """Run the command in a Job, show its output as if it had run here, and delete the Job. Returns its exit code."""
    manifests, kubectl = make_manifests(command, source, overrides, flags, options), _Kubectl(options)
    with interruptible():
        job = kubectl.create(manifests)
        print(f"Created the Job {manifests.name}. Ctrl-C deletes it.", file=sys.stderr)
        try:
            result = _follow(kubectl, job)
        finally:
            kubectl.delete(manifests)
    code, output = json.loads(result)
    print(output, end="")
    return int(code)


def _follow(kubectl: _Kubectl, job: Object) -> str:
    """Shows the log of index 0 until that has a result. A poll that fails is tried again."""
    first = f"batch.kubernetes.io/controller-uid={_uid(job)},batch.kubernetes.io/job-completion-index=0"
    name, shown, failed_polls = job["metadata"]["name"], "", 0
    while True:
        ending, text = None, shown
        try:
            found, failed_polls = kubectl.find(name), 0
            ending = _ending(found) if found else "It was deleted."
        except InputError:
            if (failed_polls := failed_polls + 1) > _MOST_FAILED_POLLS:
                raise
        with contextlib.suppress(InputError):  # It has no log until it has started.
            text = kubectl("logs", f"--selector={first}", f"--container={CONTAINER}", "--tail=-1")
        text, _, result = text.partition(f"\n{RESULT_MARK}")
        print(printable(text.removeprefix(shown)), end="", file=sys.stderr, flush=True)
        shown = text
        if "\n" in result:
            return result.partition("\n")[0]
        if ending:
            raise FaultError(f"The Job {name} ended without a result: {ending}")
        time.sleep(_POLL_SECONDS)


def _ending(job: Object) -> str | None:
    """Why the Job ended, or None. With a pod on a dead node, a Job never gets past the first two conditions below."""
    ends = ("SuccessCriteriaMet", "FailureTarget", "Complete", "Failed")
    met = (each for each in job["status"].get("conditions", ()) if each["type"] in ends and each["status"] == "True")
    return next((each.get("message") or each["type"] for each in met), None)


def _uid(job: Object) -> str:
    return str(job["metadata"]["uid"])
