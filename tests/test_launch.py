"""The launchers, against stand-ins for the programs they call."""

import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

LAUNCH = Path(__file__).parent.parent / "launch"
AWKWARD = "--workdir=a b/'c' \"d\" $(touch hacked) `x`;*"
COMMAND = ["train", "--config=abc_swin:size=tiny,res=112", AWKWARD]
IN_A_BUCKET = ["train", "--workdir=gs://bucket/run"]


class Stage:
    """A folder on the PATH whose programs log their arguments, then run a piece of Python."""

    def __init__(self, folder):
        self.folder = folder

    def program(self, name, body=""):
        (path := self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(
            f"#!{sys.executable} -S\nimport json, os, subprocess, sys\nargs = sys.argv[1:]\n"
            f"log = {str(self.folder / path.name)!r} + '.log'\n"
            "open(log, 'a').write(json.dumps(args) + '\\n')\ncalls = open(log).readlines()\n" + body
        )
        path.chmod(0o755)

    def calls(self, name):
        log = self.folder / f"{name}.log"
        return list(map(json.loads, log.read_text().splitlines())) if log.exists() else []

    def start(self, script, *arguments, **variables):
        own = {
            "PATH": f"{self.folder}:{os.environ['PATH']}",
            "HOME": str(self.folder),
            "SSH_AUTH_SOCK": "",
            "DISPLAY": "",
        }
        environment = os.environ | own | {"FACEAGE": "faceage", "FACEAGE_POLL_SECONDS": "0.01"} | variables
        pipes = dict(stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
        # `env` undoes what nohup or a background shell ignores. With no terminal, ssh-keygen asks for no passphrase.
        command = ["env", "--default-signal=HUP,INT", LAUNCH / script, *arguments]
        return subprocess.Popen(command, cwd=self.folder, env=environment, start_new_session=True, **pipes)

    def finish(self, process):
        try:
            output = process.communicate(timeout=120)
        finally:
            process.kill()
        assert not list(self.folder.rglob("hacked"))
        return subprocess.CompletedProcess(process.args, process.returncode, *output)

    def launch(self, script, *arguments, **variables):
        return self.finish(self.start(script, *arguments, **variables))


@pytest.fixture
def stage(tmp_path):
    stage = Stage(tmp_path)
    for name in (
        "gcloud",
        "kubectl",
        "sbatch",
        "scontrol",
        "srun",
        "faceage",
        "git",
    ):  # No real one is ever reached.
        stage.program(name)
    return stage


@pytest.mark.parametrize(
    "arguments",
    [
        ["local.sh"],
        ["slurm.sh"],
        ["jobset.sh", "--image=i"],
        *(["tpu.sh", a, "--name=n", "--zone=z"] for a in ("all", "create", "setup", "run", "delete")),
    ],
    ids=" ".join,
)
def test_a_dry_run_only_prints(stage, arguments):
    done = stage.launch(*arguments, "--dry-run", "--", *IN_A_BUCKET)
    assert done.returncode == 0, done.stderr
    assert done.stdout
    assert not list(stage.folder.glob("*.log"))
    assert "unknown option --typo" in stage.launch(*arguments, "--typo=1", "--", *COMMAND).stderr


@pytest.mark.parametrize("script", ["local.sh", "slurm_job.sh", "tpu.sh"])
def test_no_substitution_is_parsed_while_a_trap_is_set(script):
    """In Bash 5.2, a signal at that moment ends the script with a syntax error, and the run does not save."""
    trapped = (LAUNCH / script).read_text().partition("\ntrap ")[2]
    assert trapped
    assert not re.findall(r".*[$<>]\((?!\().*", trapped)


@pytest.mark.parametrize(
    ("first", "runs", "status"),
    [((0, 0), 1, 0), ((75, 75), 2, 0), ((137, 69), 2, 0), ((69, 2), 1, 2), ((65, 65), 1, 65)],
)
def test_local_starts_again_after_a_preemption_or_a_transient_failure(stage, first, runs, status):
    stage.program(
        "faceage", f"sys.exit({first}[int(args[-1][-1])] if sum(args[-1] in call for call in calls) == 1 else 0)"
    )
    assert stage.launch("local.sh", "--", *COMMAND).returncode == status
    calls = stage.calls("faceage")
    assert [call[:3] for call in calls] == [COMMAND] * 2 * runs
    assert sorted(call[-1] for call in calls[:2]) == ["--process_id=0", "--process_id=1"]


def test_slurm_submits_an_array(stage):
    stage.launch("slurm.sh", "--folds=0-81%8", "--gpus=4", "--", "evaluate", AWKWARD)
    (call,) = stage.calls("sbatch")
    assert {"--array=0-81%8", "--gpus-per-node=4", "--requeue", "--ntasks-per-node=1"} <= set(call)
    assert call[-3:] == ["faceage", "evaluate", AWKWARD]


def test_a_slurm_array_shares_out_a_sweep(stage):
    sweep = [*COMMAND, "--sweep=epochs=1,2,3"]
    assert "--trials goes with" in stage.launch("slurm.sh", "--trials=0-2", "--", *COMMAND).stderr
    stage.launch("slurm.sh", "--trials=0-2", "--", *sweep)
    assert "--array=0-2" in stage.calls("sbatch")[0]
    stage.program("faceage", "")
    stage.program("srun", "os.execvp(args[3], args[3:])")
    job = dict(SLURM_JOB_ID="7", SLURM_JOB_NUM_NODES="1", SLURM_CPUS_PER_TASK="8", SLURM_ARRAY_TASK_ID="2")
    assert stage.launch("slurm_job.sh", "1", "faceage", *sweep, **job).returncode == 0
    assert stage.calls("faceage") == [[*sweep, "--trials=2"]]


@pytest.mark.parametrize(
    ("gpus", "inherited", "cpus", "platforms"),
    [(8, "cpu", 64, "cuda,cpu"), (1, "rocm", 8, "rocm"), (0, "", 8, "cpu")],
)
def test_slurm_asks_for_what_its_gpus_need(stage, gpus, inherited, cpus, platforms):
    stage.launch("slurm.sh", f"--gpus={gpus}", "--", *COMMAND, JAX_PLATFORMS=inherited)
    assert {f"--cpus-per-task={cpus}", f"JAX_PLATFORMS={platforms}"} <= set(stage.calls("sbatch")[0])


@pytest.mark.parametrize(
    ("statuses", "state", "requeued"),
    [([75, 75, 69, 75, 69], "RUNNING", 4), ([75], "COMPLETING", 0), ([134, 65], "RUNNING", 1)],
)
def test_a_slurm_job_requeues_after_any_preemption_and_a_few_failures(stage, statuses, state, requeued):
    stage.program("faceage", f"sys.exit({statuses}[len(calls) - 1])")
    stage.program("srun", "os.execvpe(args[3], args[3:], os.environ | {'SLURM_PROCID': '1'})")
    stage.program("scontrol", f"print('n1\\nn2' if 'hostnames' in args else 'JobId=7 A=b\\n   JobState={state} C=d')")
    job = dict(
        JOB_ID="7", JOB_NUM_NODES="2", JOB_NODELIST="n[1-2]", CPUS_PER_TASK="8", ARRAY_JOB_ID="5", ARRAY_TASK_ID="3"
    )
    variables = {f"SLURM_{name}": value for name, value in job.items()}
    for status in statuses:
        assert stage.launch("slurm_job.sh", "1", "faceage", *COMMAND, **variables).returncode == status
    joining = ["--folds=3", "--coordinator=n1:20007", "--num_processes=2", "--process_id=1"]
    assert stage.calls("faceage")[0] == [*COMMAND, *joining]
    assert stage.calls("scontrol").count(["requeue", "5_3"]) == requeued


@pytest.mark.parametrize(
    ("hosts", "status", "requeued"),
    [
        ((1, 69), 1, 0),
        ((134, 2), 2, 0),
        ((69, 65), 65, 0),
        ((127, 134), 1, 0),
        ((139, 69), 139, 0),
        ((69, 134), 134, 1),
    ],
)
def test_one_hosts_crash_is_not_hidden_by_its_peers_status(stage, hosts, status, requeued):
    stage.program("faceage", f"sys.exit({hosts}[int(args[-1][-1])])")
    stage.program(
        "srun", "sys.exit(max(subprocess.call(args[3:], env=os.environ | {'SLURM_PROCID': n}) for n in '01'))"
    )
    stage.program("scontrol", "print('n1\\nn2' if 'hostnames' in args else 'JobId=7\\n   JobState=RUNNING')")
    job = dict(SLURM_JOB_ID="7", SLURM_JOB_NUM_NODES="2", SLURM_JOB_NODELIST="n[1-2]", SLURM_CPUS_PER_TASK="8")
    assert stage.launch("slurm_job.sh", "1", "faceage", *COMMAND, **job).returncode == status
    assert stage.calls("scontrol").count(["requeue", "7"]) == requeued


def test_a_slurm_task_passes_sigterm_on_and_waits_for_the_save(stage):
    on_term = "import signal, time\nsignal.signal(signal.SIGTERM, lambda *_: (time.sleep(0.2), sys.exit(75)))\n"
    stage.program("faceage", on_term + "time.sleep(0.1); os.kill(os.getppid(), signal.SIGTERM); time.sleep(60)")
    stage.program("srun", "os.execvpe(args[3], args[3:], os.environ | {'SLURM_PROCID': '0'})")
    stage.program("scontrol", "print('n1')")
    job = dict(SLURM_JOB_ID="7", SLURM_JOB_NUM_NODES="2", SLURM_JOB_NODELIST="n[1-2]", SLURM_CPUS_PER_TASK="8")
    assert stage.launch("slurm_job.sh", "1", "faceage", *COMMAND, **job).returncode == 75
    assert not list(stage.folder.glob(".faceage*"))


class Tpu:
    """tpu.sh, with a stand-in gcloud and workers whose installer copies in the stage's trainer."""

    JOINING = """
import signal, time
def wait_for(name):
    for _ in range(3000):
        if os.path.exists(name): return
        time.sleep(0.02)
signal.signal(signal.SIGTERM, lambda *_: sys.exit(75))
worker = int(os.environ["HOME"][-1])
attempt = 1 + sum(name.startswith(f"joined-{worker}") for name in os.listdir())
print("worker", worker, "on", os.environ["JAX_PLATFORMS"])
open(f"joined-{worker}-{attempt}", "w")
wait_for(f"joined-{1 - worker}-{attempt}")
"""

    def __init__(self, stage):
        self.stage = stage
        stage.program("gcloud", Path(__file__).with_name("stand_in_gcloud.py").read_text())
        for name, script in {
            "git": f'tar -cf "${{4#--output=}}" -C "{LAUNCH.parent}" launch',
            "image/loginctl": "",
            "image/python3": "mkdir -p .uv/bin && ln -sf ~/../../image/uv .uv/bin",
            "image/uv": "mkdir -p .venv/bin && cp ~/../../trainer .venv/bin/faceage && cp .venv/bin/{faceage,python}",
        }.items():
            (stage.folder / name).parent.mkdir(exist_ok=True)
            (stage.folder / name).write_text(f"#!/usr/bin/env bash\n{script}\n")
            (stage.folder / name).chmod(0o755)
        (stage.folder / ".ssh").mkdir()
        self.key = stage.folder / ".ssh/google_compute_engine"
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", self.key], check=True)
        self.trainer()

    def trainer(self, body=""):
        self.stage.program("trainer", f"os.chdir({str(self.stage.folder)!r}){self.JOINING}{body}")

    def start(self, verb, *command):
        return self.stage.start("tpu.sh", verb, "--name=n", "--zone=z", "--spot=true", "--restarts=2", "--", *command)

    def __call__(self, verb, *command):
        return self.stage.finish(self.start(verb, *command))

    def requests(self):
        return [call[3] for call in self.stage.calls("gcloud") if call[3] in ("create", "delete")]

    def exists(self):
        return (self.stage.folder / "workers").exists()


@pytest.fixture
def tpu(stage):
    if not all(map(shutil.which, ("flock", "setsid", "ssh-agent"))):
        pytest.skip("needs util-linux and OpenSSH's client")
    return Tpu(stage)


def test_one_command_checks_a_tpu_for_someone_with_no_key(tpu, stage):
    shutil.rmtree(tpu.key.parent)
    done = tpu("check")
    assert done.returncode == 0, done.stderr
    assert tpu.requests() == ["create", "delete"]
    assert not tpu.exists()
    assert stage.calls("trainer")[0] == ["source/benchmarks/accelerator.py"]
    assert any({"--accelerator-type=v5litepod-1", "--spot"} <= set(call) for call in stage.calls("gcloud"))


def test_dropped_connections_start_no_second_trainer(tpu, stage):
    (stage.folder / "flaky").touch()
    assert [tpu(verb).returncode for verb in ("create", "setup")] == [0, 0]
    done = tpu("run", *COMMAND)
    assert stage.calls("trainer") == [[*COMMAND, "--cluster=tpu"]] * 2
    assert sorted(done.stdout.splitlines()) == ["worker 0 on tpu,cpu", "worker 1 on tpu,cpu"]
    assert done.returncode == 0, done.stderr
    assert tpu("delete").returncode == 0
    assert not tpu.exists()


@pytest.mark.parametrize(
    ("trainer", "attempts", "status"),
    [
        ("sys.exit(65)", 1, 65),
        ("sys.exit(69)", 3, 69),
        ("sys.exit([69, 1][worker])", 1, 1),
        ("sys.exit(75 if attempt == 1 else 0)", 2, 0),
        ("sys.exit(2) if worker else wait_for('never')", 1, 2),
        ("attempt == 1 and worker and os.kill(os.getppid(), 9)", 2, 0),
    ],
    ids=["diverged", "unavailable", "a bug", "saved", "one left waiting", "rebooted"],
)
def test_a_rented_tpu_is_deleted_however_the_run_ends(tpu, stage, trainer, attempts, status):
    tpu.trainer(trainer)
    done = tpu("all", *IN_A_BUCKET)
    assert done.returncode == status, done.stderr
    assert len(stage.calls("trainer")) == 2 * attempts
    assert tpu.requests() == ["create", "delete"]
    assert not tpu.exists()


@pytest.mark.parametrize(("initiator", "tpus", "status"), [("SERVICE", 2, 0), ("USER", 1, 2)])
def test_a_tpu_is_replaced_if_the_service_took_it(tpu, stage, initiator, tpus, status):
    # The state lags behind the workers' end, and one reading fails.
    states = "\n".join(["ACTIVE", "OFFLINE", *[f"SUSPENDING\t{initiator}"] * 3, f"SUSPENDED\t{initiator}"])
    tpu.trainer(
        f"if attempt == 1 and worker: open('states', 'w').write({states!r}); open('preempted', 'w')\n"
        "if attempt == 1: wait_for('preempted'); sys.exit(75)"
    )
    done = tpu("all", *IN_A_BUCKET)
    assert done.returncode == status, done.stderr
    assert tpu.requests() == ["create", "delete"] * tpus
    assert not tpu.exists()


def test_a_run_outlives_its_launcher_and_stops_when_told(tpu, stage):
    tpu.trainer("wait_for('never')")
    tpu("create")
    assert "run `setup` first" in tpu("run", *COMMAND).stderr
    tpu("setup")
    launcher = tpu.start("run", *COMMAND)
    assert [launcher.stdout.readline()[:6] for _ in range(2)] == ["worker"] * 2
    launcher.send_signal(signal.SIGHUP)
    stage.finish(launcher)
    assert "running another command" in tpu("run", "train").stderr
    launcher = tpu.start("run", *COMMAND)
    assert "already running" in launcher.stderr.readline()
    launcher.terminate()
    assert stage.finish(launcher).returncode == 75
    assert len(stage.calls("trainer")) == 2
    assert [path.read_text() for path in stage.folder.glob("workers/*/faceage/jobs/latest/status")] == ["75\n"] * 2


def test_a_closed_terminal_saves_before_a_rented_tpu_is_deleted(tpu, stage):
    tpu.trainer("wait_for('never')")
    launcher = tpu.start("all", *IN_A_BUCKET)
    while len(stage.calls("trainer")) < 2:
        assert launcher.stdout.readline()
    launcher.send_signal(signal.SIGHUP)
    assert stage.finish(launcher).returncode == 75
    assert not tpu.exists()
    assert any(word.endswith("tpu_worker.sh stop") for call in stage.calls("gcloud") for word in call)


def test_a_tpu_that_could_not_be_deleted_is_named(tpu):
    tpu.trainer("open('states', 'w').write('OFFLINE') if worker else None")
    done = tpu("check")
    assert done.returncode == 69, done.stderr
    assert "n may still cost money" in done.stderr


def test_all_deletes_neither_results_nor_a_tpu_that_it_did_not_make(tpu):
    assert "--workdir=gs://" in tpu("all", *COMMAND).stderr
    tpu("create")
    assert "exists already" in tpu("all", *IN_A_BUCKET).stderr
    assert tpu.requests() == ["create"]
    assert tpu.exists()


def jobset(stage, *options):
    """The JobSet's spec, and its Job's."""
    spec = yaml.safe_load(stage.launch("jobset.sh", "--dry-run", "--image=i", *options, "--", *COMMAND).stdout)["spec"]
    return spec, spec["replicatedJobs"][0]["template"]["spec"]


def test_the_jobset_manifest(stage):
    _, job = jobset(stage, "--claim=c", "--hosts=4", "--gpus=2", "--service-account=ages")
    pod = job["template"]["spec"]
    (container,) = pod["containers"]
    assert container["args"][:3] == [word.replace("$", "$$") for word in COMMAND]
    assert container["args"][3:] == [
        "--coordinator=faceage-hosts-0-0.faceage:8476",
        "--num_processes=4",
        "--process_id=$(HOST_INDEX)",
    ]
    assert job["parallelism"] == 4
    assert pod["serviceAccountName"] == "ages"
    assert container["resources"] == {"requests": {"cpu": 12, "memory": "32Gi"}, "limits": {"nvidia.com/gpu": 2}}
    assert {"name": "JAX_PLATFORMS", "value": "cuda,cpu"} in container["env"]
    assert container["volumeMounts"][1]["mountPath"] == "/shared"


def test_preemptions_take_none_of_a_jobsets_restarts(stage):
    spec, job = jobset(stage)

    def job_failure(status, condition):  # In the words of Kubernetes' Job controller.
        for index, rule in enumerate(job["podFailurePolicy"]["rules"]):
            ending = f"matching {rule['action']} rule at index {index}"
            if {"type": condition, "status": "True"} in rule.get("onPodConditions", []):
                return f"Pod default/p has condition {condition} {ending}"
            if status in rule.get("onExitCodes", {}).get("values", []):
                return f"Container faceage for pod default/p failed with exit code {status} {ending}"
        return "Job has reached the specified backoff limit"

    def action(status, condition=None):
        for rule in spec["failurePolicy"]["rules"]:
            if re.search("|".join(rule["onJobFailureMessagePatterns"]), job_failure(status, condition)):
                return rule["action"]
        return "RestartJobSet"

    assert {action(2), action(65)} == {"FailJobSet"}
    assert {action(75), action(137, "DisruptionTarget")} == {"RestartJobSetAndIgnoreMaxRestarts"}
    assert {action(69), action(137), action(1)} == {"RestartJobSet"}


def test_a_dry_run_can_be_pasted_into_a_shell(stage):
    assert shlex.split(stage.launch("slurm.sh", "--dry-run", "--", *COMMAND).stdout)[-3:] == COMMAND
