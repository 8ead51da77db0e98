#!/bin/bash
# Trains under SLURM, and goes on after pre-emption and after the time limit. See docs/devices.md.
#
#   sbatch --nodes 2 --gpus-per-node 8 examples/train.sbatch --config-name large_960h \
#       task.data=data model.w2v_path=libri960_big.pt checkpoint.save_dir=/shared/run
#
#SBATCH --job-name=w2v
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@300

# Five minutes before the time limit. The ranks save at their next update, and end with 143.
out_of_time=false
trap 'out_of_time=true; scancel --signal=TERM "$SLURM_JOB_ID"' USR1
# Pre-emption and scancel signal the ranks themselves. Stay until they have saved.
trap : TERM

# A node's one task starts a rank for each of its GPUs.
srun --kill-on-bad-exit=0 fairseq-hydra-train --user-dir w2v_plugin "$@" \
    "distributed_training.distributed_port=$((20000 + SLURM_JOB_ID % 10000))" &
step=$!
while kill -0 "$step" 2>/dev/null; do
    wait "$step" # a signal ends the wait early
done
wait "$step"
status=$?

# SLURM requeues a job that it pre-empts at once, but not one that ends within its grace time.
# A job that was cancelled is no longer running, and stays ended.
job=$(scontrol show job "$SLURM_JOB_ID")
if [[ $status = 143 && $job = *JobState=RUNNING* ]]; then
    if $out_of_time || [[ $job = *PreemptTime=[0-9]* ]]; then
        scontrol requeue "$SLURM_JOB_ID"
    fi
fi
exit "$status"
