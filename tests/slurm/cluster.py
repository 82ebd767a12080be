"""A SLURM of one node, with its files in a temporary folder and a network namespace that holds only loopback."""

import os
import secrets
import subprocess
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from tests.launch.jobs import ROOT, wait_until

# `linuxproc` needs no cgroups, and gives a signal to every process of a step. A requeued job waits for `cred_expire`.
CONFIG = """\
ClusterName=lockstep
SlurmctldHost=localhost(127.0.0.1)
SlurmUser=root
AuthInfo=socket={folder}/munge.socket,cred_expire=10
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SchedulerParameters=sched_interval=1
SlurmdParameters=config_overrides
KillWait=60
NodeName=localhost NodeAddr=127.0.0.1 CPUs=2
PartitionName=all Nodes=localhost Default=YES
"""
# SLURM resolves addresses with AI_ADDRCONFIG, to which 127.0.0.1 alone counts as no network.
LOOPBACK = "ip link set lo up && ip address add 127.0.0.2/8 dev lo"


class Cluster:
    def __init__(self, folder):
        self.folder = folder
        self.daemons = []
        inherited = {name: value for name, value in os.environ.items() if not name.startswith(("SLURM", "SBATCH"))}
        self.environment = {
            **inherited,
            "SLURM_CONF": str(folder / "slurm.conf"),
            "PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")])),
        }

    def start(self):
        folder = self.folder
        folder.chmod(0o755)  # munged asks for it
        (folder / "slurm.conf").write_text(CONFIG.format(folder=folder))
        (folder / "munge.key").touch(0o600)
        (folder / "munge.key").write_bytes(secrets.token_bytes(128))
        files = {"socket": "socket", "key-file": "key", "pid-file": "pid", "seed-file": "seed"}
        options = [f"--{option}={folder}/munge.{suffix}" for option, suffix in files.items()]
        # The namespace is munged's, and all else enters it. It goes with its last process.
        self._start("unshare", "--net", "sh", "-c", f'{LOOPBACK} && exec "$@"', "sh", "munged", "-F", *options)
        wait_until((folder / "munge.socket").exists, 30)
        self._start(*self._inside("slurmctld", "-D"))
        self._start(*self._inside("slurmd", "-D", "-N", "localhost"))
        wait_until(lambda: self.run("sinfo", "--noheader", "--format=%t") == "idle", 60)

    def stop(self):
        munged, *slurm = self.daemons
        for daemon in reversed(slurm):
            _end(daemon)
        for process in self.job_processes():
            with suppress(psutil.NoSuchProcess):
                process.kill()
        _end(munged)
        print((self.folder / "daemons.log").read_text())  # pytest shows it after a failure

    def run(self, *command, cwd=None):
        """What the command printed. It must succeed."""
        options = {"stdin": subprocess.DEVNULL, "capture_output": True, "text": True, "timeout": 150}
        done = subprocess.run(self._inside(*command), cwd=cwd, env=self.environment, **options)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout.strip()

    def state(self, job):
        return self.run("squeue", "--noheader", "--states=all", f"--jobs={job}", "--format=%T")

    def job_processes(self):
        """All that lives in the namespace, whoever its parent is by now, but the daemons and slurmctld's helper."""
        namespace, daemons = _namespace(self.daemons[0].pid), {daemon.pid for daemon in self.daemons}
        if namespace in (None, _namespace(os.getpid())):
            return []
        return [
            process
            for process in psutil.process_iter(["name"])
            if _namespace(process.pid) == namespace
            and process.pid not in daemons
            and process.info["name"] != "slurmscriptd"
        ]

    def _inside(self, *command):
        return ["nsenter", f"--target={self.daemons[0].pid}", "--net", *command]

    def _start(self, *command):
        with open(self.folder / "daemons.log", "a") as log:
            streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
            self.daemons.append(subprocess.Popen(command, cwd=self.folder, env=self.environment, **streams))


@contextmanager
def running_cluster():
    with tempfile.TemporaryDirectory(prefix="lockstep-slurm-") as folder:
        cluster = Cluster(Path(folder))
        try:
            cluster.start()
            yield cluster
        finally:
            cluster.stop()


def _namespace(pid):
    """None for a process that has ended."""
    with suppress(OSError):
        return os.readlink(f"/proc/{pid}/ns/net")


def _end(daemon):
    daemon.terminate()
    with suppress(subprocess.TimeoutExpired):
        daemon.wait(20)
    daemon.kill()
    daemon.wait()
