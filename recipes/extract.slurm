#!/bin/bash
# sbatch recipes/extract.slurm SLIDES OUT [more options of pgcidl extract]
# Submit it again to finish what was cut off. For GPUs, add: sbatch --gres=gpu:1 ...
#SBATCH --job-name=pgcidl-extract
#SBATCH --array=1-20
#SBATCH --cpus-per-task=8
#SBATCH --mem=16G
#SBATCH --time=04:00:00
set -euo pipefail
slides=$1 out=$2
shift 2
# To submit only some parts again, as with --array=3,7, set PARTS to the original number.
pgcidl extract "$slides" --out "$out" --shard "$SLURM_ARRAY_TASK_ID/${PARTS:-$SLURM_ARRAY_TASK_COUNT}" "$@"
