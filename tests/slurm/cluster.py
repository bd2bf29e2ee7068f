"""A private two-node Slurm cluster on loopback, with its own munge key and its own SLURM_CONF."""

import getpass
import os
import shutil
import socket
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

from onav.training.launch.launcher import reserved_port
from tests.helpers import wait_until

PATH = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"], "/usr/sbin"])
NEEDED = ("munged", "slurmctld", "slurmd", "sbatch")
MISSING = [name for name in NEEDED if shutil.which(name, path=PATH) is None]

CONFIGURATION = """
ClusterName=onav
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmUser={user}
SlurmdUser={user}
AuthInfo=socket={root}/munge.socket
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
StateSaveLocation={root}/state
SlurmdSpoolDir={root}/spool-%n
SlurmctldPidFile={root}/slurmctld.pid
SlurmdPidFile={root}/slurmd-%n.pid
SlurmctldLogFile={root}/slurmctld.log
SlurmdLogFile={root}/slurmd-%n.log
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=1,batch_sched_delay=0
SlurmdParameters=config_overrides
ReturnToService=2
MessageTimeout=60
GresTypes=gpu
NodeName=n1 NodeHostname={host} NodeAddr=127.0.0.1 Port={ports[1]} CPUs={cpus} {gres}
NodeName=n2 NodeHostname={host} NodeAddr=127.0.0.1 Port={ports[2]} CPUs={cpus} {gres}
PartitionName=only Nodes=n1,n2 Default=YES
"""


@contextmanager
def private_cluster(cpus=2, gpus=0):
    """Yields a function that runs a Slurm command against this cluster, and no other.

    Its GPUs are pseudo-terminals, which Slurm hands out like real ones.
    """
    with ExitStack() as stack:
        # Socket paths must be short.
        root = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        root.chmod(0o755)
        ports = [stack.enter_context(reserved_port()) for _ in range(3)]
        host, user = socket.gethostname().split(".")[0], getpass.getuser()
        nodes = {"cpus": cpus, "gres": f"Gres=gpu:{gpus}" * bool(gpus)}
        (root / "slurm.conf").write_text(
            CONFIGURATION.format(root=root, ports=ports, host=host, user=user, **nodes)
        )
        terminals = [os.openpty() for _ in range(gpus)]
        for end in (end for pair in terminals for end in pair):
            stack.callback(os.close, end)
        devices = [os.ttyname(end) for _, end in terminals]
        (root / "gres.conf").write_text("".join(f"Name=gpu File={each}\n" for each in devices))
        (root / "munge.key").write_bytes(os.urandom(128))
        (root / "munge.key").chmod(0o600)
        for name in ("state", "spool-n1", "spool-n2"):
            (root / name).mkdir()
        variables = {**os.environ, "PATH": PATH, "SLURM_CONF": str(root / "slurm.conf")}

        def daemon(*command):
            process = subprocess.Popen(
                command, env=variables, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
            )
            stack.callback(process.wait)
            stack.callback(process.terminate)
            return process

        def slurm(*command, **options):
            return subprocess.check_output(
                list(map(str, command)), env=variables, text=True, **options
            ).strip()

        files = [f"--{name}-file={root}/munge.{name}" for name in ("key", "pid", "log", "seed")]
        munged = daemon(
            "munged", "--foreground", "--force", f"--socket={root}/munge.socket", *files
        )
        wait_until((root / "munge.socket").exists, munged)
        controller = daemon("slurmctld", "-D")
        for node in ("n1", "n2"):
            daemon("slurmd", "-D", "-N", node)
        wait_until(lambda: slurm("sinfo", "-h", "-o", "%D %t") == "2 idle", controller, seconds=90)
        try:
            yield slurm
        finally:
            slurm("scancel", "--partition=only")
            wait_until(lambda: not slurm("squeue", "-h"), seconds=90)
