"""Runs rendered pods as processes: volumes are folders, and the network is loopback.

Paths, ports and host names are mapped to this machine. The rest is used as it was rendered.
"""

import http.client
import os
import re
import shutil
import socket
import subprocess
import tempfile
from contextlib import closing, suppress
from pathlib import Path

from deploy.chart import NAMESPACE, containers, pod_templates
from deploy.images import IS_ROOT, as_user
from kvstore.tools.local_redis import free_port
from support.servers import Process, wait_until


def get(port, path, timeout=10):
    """The status and the body, or None and the error."""
    try:
        with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=timeout)) as connection:
            connection.request("GET", path)
            reply = connection.getresponse()
            return reply.status, reply.read().decode()
    except OSError as error:
        return None, str(error)


def replace_all(text, replacements):
    longest_first = sorted(replacements, key=len, reverse=True)
    pattern = rf"(?<![\w.-])({'|'.join(map(re.escape, longest_first))})(?![\w-])"
    return re.sub(pattern, lambda found: str(replacements[found[0]]), text)


def project(folder, files):
    """Fill a volume as the kubelet does, by swapping one link that all its files go through."""
    version = Path(tempfile.mkdtemp(dir=folder, prefix=".."))
    version.chmod(0o755)
    for name, text in files.items():
        (version / name).write_text(text)
        with suppress(FileExistsError):
            (folder / name).symlink_to(f"..data/{name}")
    (folder / "..next").symlink_to(version.name)
    (folder / "..next").replace(folder / "..data")


class Program(Process):
    def __init__(self, command, log, env=None):
        self._log = log
        with log.open("w") as output:
            self.process = subprocess.Popen(
                list(map(str, command)), env=env, cwd=log.parent, stdout=output, stderr=output
            )

    @property
    def log(self):
        return self._log.read_text()

    def wait_for(self, condition, seconds=60):
        def met():
            assert self.process.poll() is None, self.log
            return condition()

        try:
            return wait_until(met, seconds)
        except AssertionError as error:
            error.add_note(self.log[-4000:])
            raise


class Node:
    """One machine, with a release's objects. `secrets` maps names to their files."""

    def __init__(self, objects, secrets, images, folder, cleanup):
        self.objects, self.secrets, self.images = objects, secrets, images
        self.folder, self.cleanup, self.pods = folder, cleanup, []
        self.ports = {
            port["containerPort"]: free_port()
            for template in pod_templates(objects).values()
            for container in containers(template).values()
            for port in container.get("ports", [])
        }
        self.services = {
            name: it["spec"] for (kind, name), it in objects.items() if kind == "Service"
        }
        self.network = {"0.0.0.0": "127.0.0.1", "[::]": "127.0.0.1"}
        self.network |= {str(rendered): local for rendered, local in self.ports.items()}
        self.network |= {f"{name}.{NAMESPACE}.svc": "127.0.0.1" for name in self.services}

    def pod(self, workload):
        self.pods.append(Pod(self, pod_templates(self.objects)[workload], workload))
        return self.pods[-1]

    def address(self, service):
        return f"127.0.0.1:{self.ports[self.services[service]['ports'][0]['port']]}"

    def rotate(self, secret, files):
        self.secrets[secret] = files
        for pod in self.pods:
            pod.project_secrets()

    def service_links(self):
        links = {}
        for name, spec in self.services.items():
            prefix, ip = name.upper().replace("-", "_"), "127.0.0.1"
            (port_name, number), *_ = [(port["name"], port["port"]) for port in spec["ports"]]
            url, tcp = f"tcp://{ip}:{number}", f"PORT_{number}_TCP"
            own = {"SERVICE_HOST": ip, "SERVICE_PORT": number, "PORT": url, tcp: url}
            own |= {f"SERVICE_PORT_{port_name.upper()}": number, f"{tcp}_PROTO": "tcp"}
            own |= {f"{tcp}_PORT": number, f"{tcp}_ADDR": ip}
            links |= {f"{prefix}_{suffix}": str(value) for suffix, value in own.items()}
        return links


class Pod:
    def __init__(self, node, template, workload):
        self.node, self.spec, self.containers = node, template["spec"], containers(template)
        self.spec.setdefault("volumes", [])
        self.name = f"{workload}-{len(node.pods)}"
        self.folder = node.folder / self.name
        self.folder.mkdir()
        self.volumes = {each["name"]: self._make_volume(each) for each in self.spec["volumes"]}
        self.running = {}
        self.project_secrets()

    def start(self, commands=None, env=None):
        """In the kubelet's order. `commands` replaces the program of the containers it names."""
        for name, container in self.containers.items():
            stand_in = (commands or {}).get(name)
            command, variables = self._prepare(container, stand_in, container.get("args"))
            program = Program(command, self.folder / f"{name}.log", variables | (env or {}))
            self.running[name] = self.node.cleanup.enter_context(program)
            if (
                container in self.spec.get("initContainers", [])
                and "restartPolicy" not in container
            ):
                assert program.process.wait(60) == 0, program.log
            elif not stand_in:
                first = "startupProbe" if "startupProbe" in container else "readinessProbe"
                program.wait_for(lambda name=name, first=first: self.probe(name, first))
        return self

    def probe(self, name, kind):
        container = self.containers[name]
        probe = container[kind]
        action = probe.get("httpGet") or probe["tcpSocket"]
        numbers = {port["name"]: port["containerPort"] for port in container["ports"]}
        port, timeout = self.node.ports[numbers[action["port"]]], probe.get("timeoutSeconds", 1)
        if "httpGet" in probe:
            return 200 <= (get(port, action["path"], timeout)[0] or 0) < 400
        with suppress(OSError), socket.create_connection(("127.0.0.1", port), timeout):
            return True
        return False

    def exec(self, name, *command):
        command, env = self._prepare(self.containers[name], list(command), [])
        return subprocess.run(command, env=env, cwd="/", capture_output=True, text=True, timeout=60)

    def project_secrets(self):
        for volume in self.spec["volumes"]:
            if secret := volume.get("secret"):
                held = self.node.secrets[secret["secretName"]]
                files = {item["path"]: held[item["key"]] for item in secret["items"]}
                project(self.volumes[volume["name"]], files)

    def _make_volume(self, volume):
        if host := volume.get("hostPath"):
            folder = self.node.folder / host["path"].lstrip("/")
            assert folder.exists() or host["type"] == "DirectoryOrCreate"
            folder.mkdir(0o755, parents=True, exist_ok=True)
        else:
            (folder := self.folder / volume["name"]).mkdir()
            folder.chmod(0o777 if "emptyDir" in volume else 0o755)
        return folder

    def _source(self, mount):
        volume = self.volumes[mount["name"]]
        if not (folder := volume / mount.get("subPath", "")).exists():
            folder.mkdir()
            shutil.copymode(volume, folder)
        return folder

    def _prepare(self, container, command, args):
        image = self.node.images[container["image"].partition(":")[0]]
        mounted = container.get("volumeMounts", [])
        mounts = {it["mountPath"]: self._source(it) for it in mounted}

        def localize(text):
            return image.localize(replace_all(text, mounts | self.node.network))

        for volume in self.spec["volumes"]:
            if "configMap" in volume and self.volumes[volume["name"]] in mounts.values():
                files = self.node.objects["ConfigMap", volume["configMap"]["name"]]["data"]
                project(self.volumes[volume["name"]], {k: localize(v) for k, v in files.items()})
        fields = {"metadata.name": self.name, "status.podIP": "127.0.0.1", "spec.nodeName": "node"}
        own = {}

        def expand(text):
            return re.sub(r"\$\((\w+)\)", lambda found: own.get(found[1], found[0]), text)

        for it in container.get("env", []):
            path = it.get("valueFrom", {}).get("fieldRef", {}).get("fieldPath")
            own[it["name"]] = fields[path] if path else expand(it["value"])
        command = command or container.get("command") or image.entrypoint
        words = [localize(expand(word)) for word in [*command, *(args or [])]]
        # The chart turns the links off, but a pod that adopts its sidecar may not.
        env = self.node.service_links() | {k: localize(v) for k, v in (image.env | own).items()}
        identity = self.spec.get("securityContext", {}) | container["securityContext"]
        uid, gid = image.user.split(":")
        uid, gid = identity.get("runAsUser", uid), identity.get("runAsGroup", gid)
        assert identity["capabilities"] == {"drop": ["ALL"]}
        words[0] = shutil.which(words[0], path=env["PATH"])
        return [*as_user(uid, gid, identity.get("supplementalGroups", ())), *words], env


# Only root can take on other ids, so any other user's pods keep that user's group.
OWN_IDS = {} if IS_ROOT else {"runAsGroup": os.getgid()}
