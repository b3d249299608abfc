#!/usr/bin/env bash
# What launch/slurm.sh submits. Slurm runs a copy from its own folder, so this file stands alone.
#
#   slurm_job.sh RESTARTS COMMAND...

# Bash 5.2 dies if a trap fires while it parses a command substitution in parentheses, so backticks are used.
# shellcheck disable=SC2006
set -uo pipefail

# srun returns the highest status of its tasks, and when one host crashes the others end with 69 or 134. So each task
# adds 180 to the status of a failure that a restart would not mend.
# shellcheck disable=SC2317 # It runs on the nodes.
task() {
  trap 'kill -TERM $!' TERM
  "$@" "--process_id=$SLURM_PROCID" &
  while kill -0 $! 2>/dev/null; do wait $!; done # A trapped signal cuts `wait` short.
  wait $!
  local own=$?
  exit $((own == 0 || own == 69 || own == 75 || own >= 134 ? own : own < 75 ? own + 180 : 181))
}

restarts=$1 command=("${@:2}")
share=--folds
for word; do [[ ${word%%=*} != --sweep ]] || share=--trials; done
[[ -z ${SLURM_ARRAY_TASK_ID:-} ]] || command+=("$share=$SLURM_ARRAY_TASK_ID")
if ((SLURM_JOB_NUM_NODES > 1)); then
  first=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
  flags=("--coordinator=$first:$((20000 + SLURM_JOB_ID % 10000))" "--num_processes=$SLURM_JOB_NUM_NODES")
  command=(bash -c "$(declare -f task); task \"\$@\"" faceage "${command[@]}" "${flags[@]}")
fi

trap : TERM # Outlive the signal, so that the tasks have time to save.
# A cluster may be set to end all tasks when the first ends, while host 0 still writes.
srun "--cpus-per-task=$SLURM_CPUS_PER_TASK" --kill-on-bad-exit=0 --wait=0 "${command[@]}"
status=$?
((status <= 180 || status == 255)) || status=$((status - 180))

# 75 is a run that saved after SIGTERM, and 69 or 134 a transient failure. Slurm's own count takes in both.
failures=.faceage-failures-$SLURM_JOB_ID
again=$((status == 75))
if ((status == 69 || status == 134)) && echo >>"$failures"; then again=$((`wc -l <"$failures"` <= restarts)); fi

# A cancelled job saves too, but is no longer RUNNING.
if ((again)) && scontrol show job "$SLURM_JOB_ID" | awk -v id="JobId=$SLURM_JOB_ID" '
  $1 ~ /^JobId=/ { own = $1 == id } own && $1 == "JobState=RUNNING" { found = 1 } END { exit !found }'; then
  # The last task of an array shares its id with the whole array.
  scontrol requeue "${SLURM_ARRAY_JOB_ID:-$SLURM_JOB_ID}${SLURM_ARRAY_TASK_ID:+_$SLURM_ARRAY_TASK_ID}"
else
  rm -f "$failures"
fi
exit "$status"
