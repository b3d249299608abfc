"""Runs the commands in the tutorials, and checks the links in the manual."""

import os
import re
import shlex
import subprocess
from pathlib import Path

import pytest
from support import metrics_of, save_face

from faceage_jax.commands import flags

ROOT = Path(__file__).parent.parent
PAGES = [*ROOT.glob("*.md"), *(ROOT / "docs").glob("*.md")]
TINY = ",size=nano,res=32,epochs=2,batch=16,init=random,train_blocks=0"

# sbatch runs the first two tasks of the array at once. The `faceage` that they start only records its arguments.
MOCKS = {
    "sbatch": """
        [[ " $* " == *" --array=0-81%8 "* ]] || exit 1
        while [[ $1 == --* ]]; do shift; done
        export SLURM_JOB_ID=1 SLURM_JOB_NUM_NODES=1 SLURM_CPUS_PER_TASK=1
        SLURM_ARRAY_TASK_ID=0 "$@" && SLURM_ARRAY_TASK_ID=1 "$@" """,
    "srun": 'while [[ $1 == --* ]]; do shift; done; exec "$@"',
    "faceage": 'echo faceage "${@@Q}" >>tasks.txt',
}


@pytest.fixture
def follow(tmp_path, monkeypatch, faceage):
    """Runs a tutorial in an empty folder, and returns the output of each `faceage` command."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("FACEAGE_DATA_DIR", str(tmp_path / "data"))

    def run(page):
        text, outputs = (ROOT / "docs" / page).read_text(), []
        for command in _commands("".join(re.findall("```sh\n(.*?)```", text, re.DOTALL))):
            for program, *arguments in _submitted(command) if command[0] == "launch/slurm.sh" else [command]:
                assert program == "faceage"
                status, out, err = faceage(*_for_a_cpu(arguments))
                assert status == 0, err
                outputs.append(out)
        for path in re.findall("`(runs/[^`]+)`", text):
            assert Path(path).exists()
        return outputs

    return run


def _commands(script):
    return [shlex.split(line) for line in script.replace("\\\n", "").splitlines() if line]


def _submitted(command):
    """The commands that the tasks of a Slurm job would run."""
    (mocks := Path("mocks").absolute()).mkdir(exist_ok=True)
    for name, body in MOCKS.items():
        (mocks / name).write_text(f"#!/usr/bin/env bash\n{body}\n")
        (mocks / name).chmod(0o755)
    Path("tasks.txt").write_text("")
    environment = os.environ | {"PATH": f"{mocks}:{os.environ['PATH']}", "FACEAGE": "faceage"}
    subprocess.run([ROOT / command[0], *command[1:]], env=environment, check=True, timeout=60)
    return _commands(Path("tasks.txt").read_text())


def _for_a_cpu(arguments):
    """Shrinks the model, plans for this machine, and skips the detector, which would need a download."""
    arguments = [word + TINY if word.startswith("--config=") else word for word in arguments if word != "--device=h100"]
    return [*arguments, "--align=none"] if arguments[0] == "prepare" else arguments


def test_from_photos_to_a_model(follow):
    for number in range(45):
        age = 5 + number * 7 % 70
        save_face(Path(f"photos/person{number // 3}/{age}/a.jpg"), age, number)
    save_face(Path("portrait.jpg"), number=100)

    prepared, trained, predicted = follow("tutorial-photos.md")

    assert re.search(r"people +15\n", prepared)
    assert f"MAE {metrics_of(Path('runs/mine'))['test']['mae']:.2f} years" in trained
    report = Path("runs/mine/report.html").read_text()
    parts = re.findall(r"^- \*\*(.*?)\*\*", (ROOT / "docs/tutorial-photos.md").read_text(), re.MULTILINE)
    assert parts
    assert [part for part in parts if part not in report] == []
    header, row = map(str.split, predicted.splitlines())
    assert header[:4] == ["age", "low", "high", "p_at_least_18"]
    assert float(row[1]) <= float(row[0]) <= float(row[2])


def test_a_papers_experiment_on_slurm(follow):
    for number in range(36):
        age = 2 + number * 7 % 60
        save_face(Path(f"FGNET/images/{1 + number // 3:03}A{age:02}.JPG"), age, number)

    _, plan, *tasks, table, latex = follow("tutorial-paper.md")

    assert re.search("^Memory .* The run fits", plan, re.MULTILINE)
    assert re.search("^Time +at least", plan, re.MULTILINE)
    assert "departs from the paper" in plan
    assert len(tasks) == 4
    for workdir in ("runs/plain", "runs/abc"):
        pooled = metrics_of(Path(workdir))["test"]
        assert pooled["people"] == 2
        assert f"{pooled['mae']:.2f}" in table
        assert f"{pooled['mae']:.2f}" in latex
    assert "model.abc_swin.branch" in table


def test_every_command_in_the_manual_and_the_help_parses():
    scripts = [script for page in PAGES for script in re.findall("```sh\n(.*?)```", page.read_text(), re.DOTALL)]
    lines = "".join(scripts).replace("\\\n", "").replace("=N ", "=2 ").replace("=I\n", "=0\n").splitlines()
    commands = [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("faceage ")]
    commands += [[name, *example.split()] for name, example in flags.EXAMPLES.items()]
    assert {flags.parse(command).command for command in commands} == flags.EXAMPLES.keys()


def _prose(page):
    return re.sub("```.*?```", "", page.read_text(), flags=re.DOTALL)


def _anchors(page):
    """The anchors that GitHub makes from a page's headings."""
    headings = re.findall("^#+ (.*)", _prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_relative_link_resolves():
    broken, linked = [], set()
    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", _prose(page)):
            linked.add(target := (page.parent / path).resolve() if path else page)
            if not target.exists() or (anchor and anchor not in _anchors(target)):
                broken.append(f"{page.name}: {path}#{anchor}")
    assert broken == []
    assert [page.name for page in PAGES if page.resolve() not in linked] == []
