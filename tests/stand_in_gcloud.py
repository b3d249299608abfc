"""`gcloud compute tpus` for a TPU of two workers, each a home folder beside this program.

As the real one does, it
- copies to several workers only with its key in ssh-agent;
- runs a command again when the connection drops, up to ten times, and exits with the first worker's failure;
- refuses to delete a request that is PROVISIONING or SUSPENDING.

The file `states` has a line for each coming reading of the state, and the last line stays. While the file `preempted`
exists, no worker answers. With the file `flaky`, each call's first connection drops just before its end.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path

cloud = Path(sys.argv[0]).parent
homes = [cloud / "workers" / name for name in "01"]
verb, *words = sys.argv[4:]
flags = dict(word.partition("=")[::2] for word in words if word.startswith("--"))
states = (cloud / "states").read_text().splitlines() if (cloud / "states").exists() else []


def set_states(lines):
    (cloud / "states").write_text("\n".join(lines))


def ssh(home):
    environment = os.environ | {"HOME": str(home), "PATH": f"{cloud / 'image'}:{os.environ['PATH']}"}
    drops = int((cloud / "flaky").exists())
    for attempt in range(10):
        print(f"SSH: Attempting to connect to worker {home.name}...", file=sys.stderr)
        # Like sshd, it waits until nothing holds the command's output open.
        done = subprocess.run(["bash", "-c", flags["--command"]], cwd=home, env=environment, capture_output=True)
        sys.stdout.buffer.write(done.stdout)
        sys.stderr.buffer.write(done.stderr)
        if done.returncode != 255 and attempt >= drops:
            return done.returncode
    return 255


if verb == "create":
    if states:
        sys.exit("ALREADY_EXISTS")
    for home in homes:
        home.mkdir(parents=True)
    set_states(["WAITING_FOR_RESOURCES", "PROVISIONING", "ACTIVE"])
elif verb == "list":
    if states[:1] == ["OFFLINE"]:
        set_states(states[1:] or states)
        sys.exit("gcloud crashed (ConnectionError)")
    print("another\tSUSPENDED\tSERVICE", *[f"n\t{state}" for state in states[:1]], sep="\n")
    set_states(states[1:] or states)
elif verb == "delete":
    if states[0].split()[0] in ("PROVISIONING", "SUSPENDING") or (states[0] == "ACTIVE" and "--force" not in flags):
        sys.exit(f"DeleteQueuedResource is not supported when state is {states[0]}")
    set_states([])
    shutil.rmtree(cloud / "workers")
    (cloud / "preempted").unlink(missing_ok=True)
elif not states or (cloud / "preempted").exists():
    sys.exit(255 if states else "NOT_FOUND")
elif verb == "scp":
    key = Path.home() / ".ssh/google_compute_engine.pub"
    if key.read_text().split()[1] not in subprocess.run(["ssh-add", "-L"], capture_output=True, text=True).stdout:
        sys.exit("SSH Key is not present in the SSH agent.")
    for home in homes:
        shutil.copy(words[0], home / words[1].partition(":")[2])
else:
    sys.exit(next(filter(None, [ssh(home) for home in homes[: None if flags["--worker"] == "all" else 1]]), 0))
