#!/usr/bin/env bash
# Runs faceage on Kubernetes as a JobSet, one pod a host. The cluster needs JobSet 0.10 or later.
#
#   docker build -f launch/Dockerfile -t REGISTRY/faceage . && docker push REGISTRY/faceage
#   launch/jobset.sh [--dry-run] --image=REGISTRY/faceage --claim=shared -- \
#     train --config=abc_swin:dataset=morph2 --data_dir=/shared/data --workdir=/shared/run
#
#   --name=faceage  --hosts=2  --gpus=8 (a host)  --grace=120 (seconds to save in)
#   --cpus=N  --memory=SIZE   what a host requests; default: 6 and 16Gi for each GPU
#   --restarts=10   how often to start again after a failure; preemptions do not count
#   --service-account=default   the pods' Kubernetes account, which gives them access to buckets
#   --claim=NAME    a ReadWriteMany volume claim, mounted at /shared; leave it out when using buckets
#
# --dry-run prints the manifest, to read or to edit.
set -euo pipefail
# shellcheck source=launch/common.sh
source "$(dirname "$0")/common.sh"

options="name image claim hosts gpus cpus memory service_account restarts grace"
name=faceage image="" claim="" hosts=2 gpus=8 cpus="" memory="" service_account=default restarts=10 grace=120
parse_options "$@"
require_command
require_numbers hosts gpus restarts grace
cpus=${cpus:-$((gpus ? 6 * gpus : 6))} memory=${memory:-$((gpus ? 16 * gpus : 16))Gi}
require_numbers cpus
[[ $memory =~ ^[1-9][0-9]*[MGT]i?$ ]] || die "--memory is '$memory'; give a size with its unit, such as 64Gi"
[[ -n $image ]] || die "give --image"
[[ $name =~ ^[a-z]([a-z0-9-]{0,38}[a-z0-9])?$ ]] || die "--name takes up to 40 lower-case letters, digits and hyphens"

# Its arguments as JSON strings, which YAML reads. Kubernetes expands $(NAME) unless the dollar is doubled.
strings() {
  python3 -c 'import json, sys; print(json.dumps([word.replace("$", "$$") for word in sys.argv[1:]])[1:-1])' "$@"
}

platforms=cuda,cpu
((gpus)) || platforms=cpu

mounts="" volumes=""
if [[ -n $claim ]]; then
  mounts="{name: shared, mountPath: /shared}"
  volumes="{name: shared, persistentVolumeClaim: {claimName: $(strings "$claim")}}"
fi

manifest() {
  cat <<YAML
apiVersion: jobset.x-k8s.io/v1alpha2
kind: JobSet
metadata:
  name: "$name"
spec:
  failurePolicy:
    maxRestarts: $restarts
    # The pods' rules below put the cause into the Job's message. Any other failure takes one of the restarts.
    rules:
      - name: unmendable
        action: FailJobSet
        onJobFailureMessagePatterns: ["exit code (2|65) matching"]
      - name: preempted
        action: RestartJobSetAndIgnoreMaxRestarts
        onJobFailureMessagePatterns: ["exit code 75 matching", "condition DisruptionTarget matching"]
  replicatedJobs:
    - name: hosts
      replicas: 1
      template:
        spec:
          completionMode: Indexed
          parallelism: $hosts
          completions: $hosts
          backoffLimit: 0
          podFailurePolicy:
            rules:
              - action: FailJob
                onPodConditions: [{type: DisruptionTarget, status: "True"}]
              # A mistake in the command, a loss that is not finite, or a save after SIGTERM.
              - action: FailJob
                onExitCodes: {operator: In, values: [2, 65, 75]}
          template:
            spec:
              restartPolicy: Never
              serviceAccountName: $(strings "$service_account")
              terminationGracePeriodSeconds: $grace
              volumes: [{name: shm, emptyDir: {medium: Memory}}, $volumes]
              containers:
                - name: faceage
                  image: $(strings "$image")
                  args: [$(strings "${command[@]}"),
                    "--coordinator=$name-hosts-0-0.$name:8476", "--num_processes=$hosts", "--process_id=\$(HOST_INDEX)"]
                  env:
                    - {name: JAX_PLATFORMS, value: "$platforms"}
                    # A preempted node's replacement can be long in coming.
                    - {name: FACEAGE_JOIN_SECONDS, value: "3600"}
                    - name: HOST_INDEX
                      valueFrom:
                        fieldRef:
                          fieldPath: metadata.annotations['batch.kubernetes.io/job-completion-index']
                  resources:
                    requests: {cpu: $cpus, memory: $memory}
                    limits: {nvidia.com/gpu: $gpus}
                  volumeMounts: [{name: shm, mountPath: /dev/shm}, $mounts]
YAML
}

if $dry_run; then manifest; else manifest | kubectl create -f -; fi
