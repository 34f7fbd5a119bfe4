"""A real Kubernetes cluster of one node, inside namespaces that have no way out.

It has no registry, so its one image is made here. That holds little more than `sleep`, and the
pods get this Python and this checkout as read-only mounts. They share the node's network.
"""

import hashlib
import json
import os
import platform
import re
import shutil
import subprocess
import sys
import sysconfig
import tarfile

import pytest

from support.common import ROOT, run, wait_until, write

PROGRAMS = ("kubelet", "kube-apiserver", "kube-controller-manager", "etcd", "containerd", "runc")
NODE = "10.78.0.1"
START = f"""
ip link set lo up
ip link add name node type bridge
ip address add {NODE}/24 dev node
ip link set node up
# The machine's own folders, kernel settings and cgroups must stay as they are.
for folder in /run /var/lib /var/log; do mount -t tmpfs none $folder; done
mount --bind /proc/sys /proc/sys
for folder in /proc/sys $(findmnt -ln -t cgroup,cgroup2 -o TARGET); do
    mount -o remount,bind,ro,nosuid,nodev,noexec $folder
done
mount --make-rshared /
openssl genrsa -out account.key 2048
etcd --data-dir /var/lib/etcd >etcd.log 2>&1 &
containerd --config containerd.toml >containerd.log 2>&1 &
kube-apiserver --etcd-servers http://127.0.0.1:2379 --cert-dir certs --advertise-address {NODE} \\
    --service-account-key-file account.key --service-account-signing-key-file account.key \\
    --service-account-issuer https://local --token-auth-file tokens.csv \\
    --service-cluster-ip-range 10.79.0.0/24 --disable-admission-plugins ServiceAccount \\
    --kubelet-preferred-address-types InternalIP >apiserver.log 2>&1 &
until kubectl get --raw /readyz >/dev/null 2>&1 && ctr version >/dev/null; do sleep 0.5; done
ctr --namespace k8s.io images import --snapshotter native image.tar
kube-controller-manager --kubeconfig kubeconfig --leader-elect=false --secure-port 0 \\
    --controllers deployment,replicaset >controllers.log 2>&1 &
kubelet --config kubelet.json --kubeconfig kubeconfig --hostname-override node \\
    --node-ip {NODE} >kubelet.log 2>&1 &
echo started
wait
"""
CONTAINERD = """
version = 2
disabled_plugins = ["io.containerd.internal.v1.opt"]
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "docker.io/library/greeter:dev"
disable_cgroup = true
disable_apparmor = true
restrict_oom_score_adj = true
containerd.snapshotter = "native"
cni.conf_dir = "/run/cni"
"""
KUBELET = {
    "kind": "KubeletConfiguration",
    "apiVersion": "kubelet.config.k8s.io/v1beta1",
    "featureGates": {"KubeletInUserNamespace": True},
    "cgroupsPerQOS": False,
    "enforceNodeAllocatable": [],
    "failSwapOn": False,
    "syncFrequency": "2s",
    "localStorageCapacityIsolation": False,
    "makeIPTablesUtilChains": False,
    "oomScoreAdj": 0,
    "volumePluginDir": "/run/volume-plugins",
    "imageGCHighThresholdPercent": 100,
    "evictionHard": {"memory.available": "1Mi"},
    "authentication": {"anonymous": {"enabled": True}, "webhook": {"enabled": False}},
    "authorization": {"mode": "AlwaysAllow"},
}


class Cluster:
    """Starts the cluster. It ends with the test, as all its processes share one namespace."""

    def __init__(self, folder, launch):
        if missing := [name for name in PROGRAMS if not shutil.which(name)]:
            pytest.skip(f"needs {', '.join(missing)}, which .ci/run provides")
        if os.geteuid() != 0:
            pytest.skip("only root can give a user namespace the pods' users")
        self.folder = folder
        path = f"{os.path.dirname(shutil.which('kubelet'))}:{os.environ['PATH']}"
        self._env = {"PATH": path, "HOME": str(folder), "KUBECONFIG": str(folder / "kubeconfig")}
        self._env["NO_PROXY"] = self._env["no_proxy"] = NODE
        self._configure()
        _make_image(folder)
        isolated = "unshare --net --pid --uts --ipc --fork --kill-child --mount-proc sh -e start.sh"
        first = ["unshare", "--user", "sh", "-c", f"echo waiting; read _; exec {isolated}"]
        self._node = launch(command=first, cwd=folder, env=self._env)
        self._node.prints("waiting")
        for file in ("uid_map", "gid_map"):
            with open(f"/proc/{self._node.pid}/{file}", "w") as ids:
                ids.write("0 0 65536")
        print(file=self._node.popen.stdin, flush=True)
        self._node.prints("started", 180)

    def run(self, *words, **options):
        inside = ["nsenter", "--target", str(self._node.pid), "--net"]
        return run(*words, command=inside, cwd=self.folder, env=self._env, **options)

    def apply(self, *objects):
        listing = {"apiVersion": "v1", "kind": "List", "items": objects}
        done = self.run("kubectl", "apply", "-f", "-", input=json.dumps(listing))
        assert done.returncode == 0, done.stderr

    def wait_for(self, condition):
        wait_until(condition, 180, lambda: self.run("kubectl", "describe", "pods").stdout)

    def _configure(self):
        token, server = os.urandom(16).hex(), f"https://{NODE}:6443"
        access = {"server": server, "certificate-authority": "certs/apiserver.crt"}
        kubeconfig = {
            "clusters": [{"name": "test", "cluster": access}],
            "users": [{"name": "test", "user": {"token": token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "current-context": "test",
        }
        write(self.folder / "kubeconfig", json.dumps(kubeconfig))
        write(self.folder / "tokens.csv", f"{token},test,1,system:masters\n")
        write(self.folder / "kubelet.json", json.dumps(KUBELET))
        write(self.folder / "containerd.toml", CONTAINERD)
        write(self.folder / "start.sh", START)


def fit_to_node(pod):
    """Give a pod what it would get from a scheduler, a network plugin and a full image."""
    pod |= {"nodeName": "node", "hostNetwork": True, "dnsPolicy": "Default"}
    libraries = f"/lib/{sysconfig.get_config_var('MULTIARCH')}"
    for number, path in enumerate(sorted({libraries, sys.base_prefix, sys.prefix, str(ROOT)})):
        name = f"host{number}"
        pod["volumes"].append({"name": name, "hostPath": {"path": path}})
        mount = {"name": name, "mountPath": path, "readOnly": True}
        pod["containers"][0]["volumeMounts"].append(mount)


def _make_image(folder):
    launcher = f"#!{sys.executable}\nfrom hotplug.cli.main import main\nmain()\n"
    write(folder / "hotplug", launcher).chmod(0o755)
    sleep = shutil.which("sleep")
    libraries = re.findall(r"/\S+", subprocess.check_output(["ldd", sleep], text=True))
    with tarfile.open(folder / "layer.tar", "w", dereference=True) as layer:
        for library in libraries:
            layer.add(library)
        layer.add(sleep, "tools/sleep")
        layer.add(folder / "hotplug", "tools/hotplug")
        layer.add(ROOT / "examples/greeter/app.py", "app/app.py")
    digest = hashlib.sha256((folder / "layer.tar").read_bytes()).hexdigest()
    environment = ["PATH=/tools", "PYTHONUNBUFFERED=1", f"LD_LIBRARY_PATH={sys.base_prefix}/lib"]
    config = {
        "architecture": {"x86_64": "amd64", "aarch64": "arm64"}[platform.machine()],
        "os": "linux",
        "config": {"Cmd": ["/tools/sleep", "3600"], "WorkingDir": "/app", "Env": environment},
        "rootfs": {"type": "layers", "diff_ids": [f"sha256:{digest}"]},
    }
    manifest = [{"Config": "config.json", "RepoTags": ["greeter:dev"], "Layers": ["layer.tar"]}]
    write(folder / "config.json", json.dumps(config))
    write(folder / "manifest.json", json.dumps(manifest))
    with tarfile.open(folder / "image.tar", "w") as image:
        for name in ("config.json", "manifest.json", "layer.tar"):
            image.add(folder / name, name)
