#!/usr/bin/env bash
# What launch/tpu.sh calls on each worker. A job outlives the connection that started it.
# gcloud repeats a call whose connection dropped, so each is safe to repeat.
#
#   start ID COMMAND   runs the shell command in ~/faceage, unless a job with this id was started before
#   poll COMMAND       prints the latest job's new output, then "@state" and: running, busy (with another
#                      command), its exit status, or lost
#   stop               ends the latest job, giving it two minutes to save
set -euo pipefail
cd ~/faceage
job=jobs/latest

# Every process of a job holds its lock, which a reboot also frees.
has_ended() {
  [[ ! -e $job/alive ]] || flock --shared --wait "${1:-0}" "$job/alive" true
}

case $1 in
  start)
    mkdir -p jobs
    [[ ! -d jobs/$2 ]] && has_ended || exit 0
    job=jobs/$2
    mkdir "$job"
    printf %s "$3" >"$job/command"
    exec 9>"$job/alive" >"$job/log" 2>&1 </dev/null
    flock 9
    ln -sfn "$2" jobs/latest
    setsid bash source/launch/tpu_worker.sh supervise "$job" &
    ;;
  supervise)
    setsid bash "$2/command" &
    echo $! >"$2/pid"
    status=0
    wait $! || status=$?
    echo "$status" >"$2/status"
    kill -KILL -- "-$!" 2>/dev/null # A child left behind would keep the TPU.
    ;;
  poll)
    if has_ended; then
      state=$(cat "$job/status" 2>/dev/null || echo lost)
    elif [[ $(<"$job/command") == "$2" ]]; then
      state=running
    else
      state=busy
    fi
    if [[ -e $job/log && $state != busy ]]; then
      shown=$(cat "$job/shown" 2>/dev/null || true) lines=$(wc -l <"$job/log")
      awk -v "shown=${shown:-0}" -v "lines=$lines" 'NR > shown && NR <= lines' "$job/log"
      echo "$lines" >"$job/shown"
    fi
    echo "@state $state"
    ;;
  stop)
    has_ended || kill -TERM "$(<"$job/pid")" || true
    has_ended 120 || kill -KILL -- "-$(<"$job/pid")" || true
    ;;
esac
